//! What `vm create` and `vm set` make of a record, before a [`crate::VmCommand`] stores it.

use std::path::PathBuf;

use home::{Environment, Home, Idle, PinnedFile, PinnedModel, Record, Remotes, Settings, pins};
use models::{Imported, Model, Task, companion};

use crate::Error;

/// A change to something optional. `None` keeps the old value, and `Some(None)` takes it away.
pub type Change<T> = Option<Option<T>>;

#[derive(Debug)]
pub struct Edit {
    pub name: String,
    /// The model to pin, which is pulled if need be. `None` keeps the old one, or takes the default.
    pub model: Option<String>,
    pub settings: Settings,
    /// Whether the engine that `settings` name is pinned anew.
    pub pins_engine: bool,
    pub autostart: bool,
    /// The remote to fall back to.
    pub fallback: Change<String>,
    pub system: Change<String>,
    pub template: Change<PathBuf>,
    pub lora: Change<PathBuf>,
    pub draft: Change<String>,
}

/// A record that is yet to be stored.
#[derive(Debug)]
pub struct Edited {
    pub record: Record,
    /// The record's blobs, which `prune` leaves while this lives.
    _blobs: Vec<Imported>,
}

impl Edit {
    /// Makes the new record. It blocks, and checks all that it can before a download or a copy.
    pub fn apply(self, home: &Home, old: Option<Record>) -> Result<Edited, Error> {
        let fallback = self.fallback(home, old.as_ref())?;
        let mut environment = old
            .as_ref()
            .map(|it| it.environment.clone())
            .unwrap_or_default();
        let template = self.template.iter().flatten().next();
        let template = template
            .map(|path| companion::read_template(path).map(|text| (path, text)))
            .transpose()?;
        self.check(
            home,
            old.as_ref(),
            template.as_ref().map(|(_, text)| text.as_str()),
        )?;

        let model = match (&self.model, &old) {
            (Some(name), _) => self.obtain(home, name)?,
            (None, None) => self.obtain(home, vmm::default_model(home, &self.settings)?)?,
            (None, Some(old)) => kept_model(home, old)?,
        };
        let draft = match &self.draft {
            Some(name) => name
                .as_ref()
                .map(|name| self.obtain(home, name))
                .transpose()?,
            None => environment.draft_model().cloned(),
        };
        let lora = self
            .lora
            .clone()
            .unwrap_or_else(|| environment.lora.as_ref().map(|it| it.path.clone()));
        lora.iter()
            .try_for_each(|path| companion::check_adapter(&model, path))?;
        draft
            .iter()
            .try_for_each(|draft| companion::check_draft(&model, draft))?;

        let (model, mut blobs) = PinnedModel::import(&home.store, &model)?;
        let mut pin = |source: &PathBuf, blob: Imported| {
            let file = PinnedFile::new(source, &blob);
            blobs.push(blob);
            Some(file)
        };
        match (&self.template, &template) {
            (_, Some((path, text))) => {
                environment.template = pin(path, home.store.import_template(text)?)
            }
            (Some(None), _) => environment.template = None,
            _ => {}
        }
        match &self.lora {
            Some(Some(path)) => environment.lora = pin(path, home.store.import(path)?),
            Some(None) => environment.lora = None,
            None => {}
        }
        environment.draft = None;
        if let Some(mut draft) = draft {
            // Only the model itself looks at images.
            draft.bytes -= draft.projector_bytes();
            draft.projector = None;
            let (draft, its_blobs) = PinnedModel::import(&home.store, &draft)?;
            environment.draft = Some(draft);
            blobs.extend(its_blobs);
        }
        environment.system = self.system.unwrap_or(environment.system);
        check_environment(&environment, &model.model, &self.settings)?;

        let mut record = match old {
            None => Record::new(home, &self.name, model, self.settings)?,
            Some(old) => Record {
                model: model.model,
                model_sha256: model.sha256,
                settings: self.settings,
                ..old
            },
        };
        if self.pins_engine {
            record.pin_engine(home)?;
        }
        (record.environment, record.autostart, record.fallback) =
            (environment, self.autostart, fallback);
        Ok(Edited {
            record,
            _blobs: blobs,
        })
    }

    fn fallback(&self, home: &Home, old: Option<&Record>) -> Result<Option<String>, Error> {
        Ok(match &self.fallback {
            Some(Some(name)) => {
                let remote = Remotes::new(home).get(name)?;
                Some(remote.ok_or(home::Error::UnknownRemote(name.clone()))?.name)
            }
            Some(None) => None,
            None => old.and_then(|old| old.fallback.clone()),
        })
    }

    /// Checks the settings, and the text of a new `template`.
    fn check(
        &self,
        home: &Home,
        old: Option<&Record>,
        template: Option<&str>,
    ) -> Result<(), Error> {
        let settings = &self.settings;
        if self.autostart && matches!(settings.idle, Some(Idle::After(_))) {
            return Err(Error::IdleAutostart);
        }
        if let Some(kernel) = settings.kernel.clone().filter(|path| !path.is_file()) {
            return Err(Error::NoKernel(kernel));
        }
        if self.pins_engine && settings.engine.is_some() {
            vmm::engine(home, settings.engine.as_deref())?;
        }
        if template.is_some() || old.is_none_or(|old| old.settings.flags != settings.flags) {
            vmm::check_arguments(home, settings, template)?;
        }
        Ok(())
    }

    fn obtain(&self, home: &Home, model: &str) -> Result<Model, Error> {
        match home.store.find(model)? {
            Some(found) => Ok(found),
            None => Ok(vmm::pull(home, model, None, &self.settings)?),
        }
    }
}

/// The model of a record. Files of it that are not in the store are about to be copied there, and so
/// must still be the pinned ones.
fn kept_model(home: &Home, record: &Record) -> Result<Model, Error> {
    let mut files = record.model.files();
    if files.any(|file| home.store.hash_of_blob(file).is_none()) {
        pins::verify(home, &record.clone().into())?;
    }
    Ok(record.model.clone())
}

/// Refuses parts of an environment that would be ignored.
fn check_environment(
    environment: &Environment,
    model: &Model,
    settings: &Settings,
) -> Result<(), Error> {
    let has_template = environment.template.is_some();
    if has_template && vmm::flags::has(&settings.flags, &["--chat-template"]) {
        return Err(Error::TwoTemplates);
    }
    let given = [
        ("system", environment.system.is_some()),
        ("template", has_template),
    ];
    match given.into_iter().find(|&(_, is_given)| is_given) {
        Some((flag, _)) if model.task != Task::Generation => Err(Error::NotGenerating {
            flag,
            model: model.name.clone(),
            task: model.task,
        }),
        _ => Ok(()),
    }
}
