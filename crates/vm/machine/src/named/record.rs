//! All that a named VM is, but for its state.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use models::Model;
use serde::{Deserialize, Serialize};

use super::pins;
use crate::{Error, Home, Settings, Target};

pub(super) const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub name: String,
    /// Grows with every change, also across a removal.
    pub revision: u64,
    /// These very files, whatever its name comes to stand for.
    pub model: Model,
    pub model_sha256: Vec<String>,
    pub engine: String,
    pub settings: Settings,
    pub autostart: bool,
    /// The remote that answers when it cannot.
    pub fallback: Option<String>,
    /// Lume's VM that a macOS guest is cloned from, in place of its image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<String>,
}

impl Record {
    pub fn new(home: &Home, name: &str, model: Model, settings: Settings) -> Result<Self, Error> {
        Ok(Self {
            version: VERSION,
            name: name.into(),
            revision: 0,
            model_sha256: pins::model(home, &model)?,
            engine: pins::engine(home, &settings)?,
            model,
            settings,
            autostart: false,
            fallback: None,
            disk: None,
        })
    }

    pub(crate) fn without_disk(self) -> Self {
        Self { disk: None, ..self }
    }

    pub fn pin_model(&mut self, home: &Home, model: Model) -> Result<(), Error> {
        self.model_sha256 = pins::model(home, &model)?;
        self.model = model;
        Ok(())
    }

    /// The one that its settings name.
    pub fn pin_engine(&mut self, home: &Home) -> Result<(), Error> {
        self.engine = pins::engine(home, &self.settings)?;
        Ok(())
    }

    /// How the files differ from what it has pinned.
    pub fn drift(&self, home: &Home) -> Result<Vec<String>, Error> {
        let mut drift = Vec::new();
        let hashes = pins::model(home, &self.model)?
            .into_iter()
            .zip(&self.model_sha256);
        for (file, (now, then)) in self.model.files().zip(hashes) {
            if now != *then {
                let file = file.display();
                drift.push(format!(
                    "the model file {file} has changed: its SHA-256 was {then}, and is now {now}"
                ));
            }
        }
        let (then, now) = (&self.engine, pins::engine(home, &self.settings)?);
        if now != *then {
            drift.push(format!("the engine was {then}, and is now {now}"));
        }
        Ok(drift)
    }

    /// Follows a home that has been moved. If the model there is another, that shows as drift.
    pub(super) fn relocate(mut self, home: &Home) -> Self {
        if !self.model.path.exists()
            && let Ok(Some(model)) = home.store.get(&self.model.name)
        {
            self.model = model;
        }
        self
    }

    /// Makes it the one that follows `earlier`.
    pub(super) fn succeed(mut self, earlier: Option<&Self>) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let now = now.unwrap_or_default().as_micros().try_into().unwrap_or(0);
        self.revision = earlier
            .map_or(0, |it| it.revision.saturating_add(1))
            .max(now);
        self
    }

    pub fn target(self) -> Target {
        Target {
            model: self.model.clone(),
            settings: self.settings.clone(),
            record: Some(Arc::new(self)),
        }
    }
}
