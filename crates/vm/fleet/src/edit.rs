//! What `vm create` and `vm set` make of a record, before a [`crate::VmCommand`] stores it.

use home::{Home, Idle, Record, Remotes, Settings};
use models::Model;

use crate::Error;

#[derive(Debug)]
pub struct Edit {
    pub name: String,
    /// The model to pin, which is pulled if need be. `None` keeps the old one, or takes the default.
    pub model: Option<String>,
    pub settings: Settings,
    /// Whether the engine that `settings` name is pinned anew.
    pub pins_engine: bool,
    pub autostart: bool,
    /// The remote to fall back to. `None` keeps the old one.
    pub fallback: Option<Option<String>>,
}

impl Edit {
    /// Makes the new record. It blocks, and checks all that it can before a download.
    pub fn apply(self, home: &Home, old: Option<Record>) -> Result<Record, Error> {
        let Self {
            settings,
            autostart,
            ..
        } = self;
        if autostart && matches!(settings.idle, Some(Idle::After(_))) {
            return Err(Error::IdleAutostart);
        }
        let fallback = match self.fallback {
            Some(Some(name)) => {
                let remote = Remotes::new(home).get(&name)?;
                Some(remote.ok_or(home::Error::UnknownRemote(name))?.name)
            }
            Some(None) => None,
            None => old.as_ref().and_then(|old| old.fallback.clone()),
        };
        if let Some(kernel) = settings.kernel.clone().filter(|path| !path.is_file()) {
            return Err(Error::NoKernel(kernel));
        }
        if self.pins_engine && settings.engine.is_some() {
            vmm::engine(home, settings.engine.as_deref())?;
        }
        let Some(mut record) = old else {
            let model = self.model.as_deref().unwrap_or(models::DEFAULT_MODEL);
            let record = Record::new(home, &self.name, obtain(home, model, &settings)?, settings)?;
            return Ok(Record {
                autostart,
                fallback,
                ..record
            });
        };
        if let Some(model) = &self.model {
            record.pin_model(home, obtain(home, model, &settings)?)?;
        }
        record.settings = settings;
        if self.pins_engine {
            record.pin_engine(home)?;
        }
        Ok(Record {
            autostart,
            fallback,
            ..record
        })
    }
}

fn obtain(home: &Home, model: &str, settings: &Settings) -> Result<Model, Error> {
    match home.store.find(model)? {
        Some(found) => Ok(found),
        None => Ok(vmm::pull(home, model, None, settings.engine.as_deref())?),
    }
}
