//! A change to a named VM's environment. All of it is checked before any file is copied.

use std::path::PathBuf;

use home::{Environment, PinnedFile, PinnedModel, Settings};
use models::{Imported, Model, Store, Task, companion};

use crate::Error;

/// A change to something optional. `None` keeps the old value, and `Some(None)` takes it away.
pub type Change<T> = Option<Option<T>>;

#[derive(Debug)]
pub struct EnvironmentEdit {
    pub system: Change<String>,
    pub template: Change<PathBuf>,
    pub lora: Change<PathBuf>,
    pub draft: Change<String>,
}

/// An environment whose new files are not in the store yet.
#[derive(Debug, Default)]
pub(crate) struct Unpinned {
    /// The system prompt, and the files that stay.
    kept: Environment,
    /// A new template's file and its text.
    template: Option<(PathBuf, String)>,
    lora: Option<PathBuf>,
    pub draft: Option<Model>,
}

impl EnvironmentEdit {
    /// Applies the change to `old`, but for a new draft model, which may have to be pulled.
    pub(crate) fn over(&self, old: Environment) -> Result<Unpinned, Error> {
        let read = |path: PathBuf| companion::read_template(&path).map(|text| (path, text));
        Ok(Unpinned {
            kept: Environment {
                system: self.system.clone().unwrap_or(old.system),
                template: old.template.filter(|_| self.template.is_none()),
                lora: old.lora.filter(|_| self.lora.is_none()),
                draft: old.draft.filter(|_| self.draft.is_none()),
            },
            template: self.template.clone().flatten().map(read).transpose()?,
            lora: self.lora.clone().flatten(),
            draft: None,
        })
    }
}

/// Refuses the parts of `environment` that do not fit `model`, or that would be ignored.
pub fn check_environment(
    environment: &Environment,
    model: &Model,
    settings: &Settings,
) -> Result<(), Error> {
    let whole = Unpinned {
        kept: environment.clone(),
        ..Unpinned::default()
    };
    whole.check(model, settings)
}

impl Unpinned {
    pub fn new_template(&self) -> Option<&str> {
        self.template.as_ref().map(|(_, text)| text.as_str())
    }

    /// Refuses the parts that do not fit `model`, or that would be ignored.
    pub fn check(&self, model: &Model, settings: &Settings) -> Result<(), Error> {
        let has_template = self.template.is_some() || self.kept.template.is_some();
        if has_template && vmm::flags::has(&settings.flags, &["--chat-template"]) {
            return Err(Error::TwoTemplates);
        }
        for (flag, is_given) in [
            ("system", self.kept.system.is_some()),
            ("template", has_template),
        ] {
            if is_given && model.task != Task::Generation {
                let (model, task) = (model.name.clone(), model.task);
                return Err(Error::NotGenerating { flag, model, task });
            }
        }
        for lora in self
            .lora
            .iter()
            .chain(self.kept.lora.as_ref().map(|it| &it.path))
        {
            companion::check_adapter(model, lora)?;
        }
        for draft in self.draft.iter().chain(self.kept.draft_model()) {
            companion::check_draft(model, draft)?;
        }
        Ok(())
    }

    /// Copies the new files into the store, and adds them to `blobs`.
    pub fn pin(self, store: &Store, blobs: &mut Vec<Imported>) -> Result<Environment, Error> {
        let mut environment = self.kept;
        if let Some((source, text)) = &self.template {
            let blob = store.import_template(text)?;
            environment.template = Some(PinnedFile::new(source, &blob));
            blobs.push(blob);
        }
        if let Some(source) = &self.lora {
            let blob = store.import(source)?;
            environment.lora = Some(PinnedFile::new(source, &blob));
            blobs.push(blob);
        }
        if let Some(mut draft) = self.draft {
            // Only the model itself looks at images.
            draft.bytes -= draft.projector_bytes();
            draft.projector = None;
            let (draft, its_blobs) = PinnedModel::import(store, &draft)?;
            environment.draft = Some(draft);
            blobs.extend(its_blobs);
        }
        Ok(environment)
    }
}
