//! What `vm create` and `vm set` make of a record, before a [`crate::VmCommand`] stores it.

use home::{Home, Idle, PinnedModel, Record, Remotes, Settings, pins};
use models::{Imported, Model};

use crate::Error;
use crate::edit_environment::{Change, EnvironmentEdit};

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
    pub environment: EnvironmentEdit,
}

/// A record that is yet to be stored.
#[derive(Debug)]
pub struct Edited {
    pub record: Record,
    /// The record's blobs, which `prune` leaves while this lives.
    _blobs: Vec<Imported>,
}

impl Edit {
    /// Makes the new record. It blocks, and checks all that it can before the model is downloaded or copied.
    pub fn apply(self, home: &Home, old: Option<Record>) -> Result<Edited, Error> {
        let fallback = self.fallback(home, old.as_ref())?;
        let environment = old.as_ref().map(|it| it.environment.clone());
        let obtain = |name: &str| self.obtain(home, name);
        let mut environment = self.environment.over(environment.unwrap_or_default())?;
        self.check(home, old.as_ref(), environment.new_template())?;
        let model = match (&self.model, &old) {
            (Some(name), _) => obtain(name)?,
            (None, None) => obtain(vmm::default_model(home, &self.settings)?)?,
            (None, Some(old)) => kept_model(home, old)?,
        };
        let draft = self.environment.draft.clone().flatten();
        environment.draft = draft.as_deref().map(obtain).transpose()?;
        environment.check(&model, &self.settings)?;

        let (model, mut blobs) = PinnedModel::import(&home.store, &model)?;
        let environment = environment.pin(&home.store, &mut blobs)?;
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
