//! A named VM's record: its pinned model and engine, and its settings.

use std::iter::zip;
use std::time::UNIX_EPOCH;

use files::Format;
use models::Model;
use serde::{Deserialize, Serialize};

use crate::{Error, Home, Settings, pins};

pub const FORMAT: Format = Format {
    version: 1,
    remedy: "restore a snapshot over it, or remove the VM with `nearmetal vm rm`",
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub name: String,
    /// A number that grows with every change, also across a removal.
    pub revision: u64,
    /// The pinned files, whatever the model's name comes to stand for.
    pub model: Model,
    pub model_sha256: Vec<String>,
    pub engine: String,
    pub settings: Settings,
    pub autostart: bool,
    /// The remote that answers when the VM cannot.
    pub fallback: Option<String>,
    /// The VM in Lume's store that a macOS guest is cloned from, in place of its image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<String>,
}

impl Record {
    pub fn new(home: &Home, name: &str, model: Model, settings: Settings) -> Result<Self, Error> {
        Ok(Self {
            version: FORMAT.version,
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

    pub fn without_disk(self) -> Self {
        Self { disk: None, ..self }
    }

    pub fn pin_model(&mut self, home: &Home, model: Model) -> Result<(), Error> {
        self.model_sha256 = pins::model(home, &model)?;
        self.model = model;
        Ok(())
    }

    /// Pins the engine that the settings name.
    pub fn pin_engine(&mut self, home: &Home) -> Result<(), Error> {
        self.engine = pins::engine(home, &self.settings)?;
        Ok(())
    }

    /// How the files now differ from the pinned hashes.
    pub fn drift(&self, home: &Home) -> Result<Vec<String>, Error> {
        let mut drift = Vec::new();
        let hashes = zip(pins::model(home, &self.model)?, &self.model_sha256);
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

    /// Follows a home that has been moved. A different model at the new path shows as drift.
    pub fn relocate(mut self, home: &Home) -> Self {
        if !self.model.path.exists()
            && let Ok(Some(model)) = home.store.get(&self.model.name)
        {
            self.model = model;
        }
        self
    }

    /// Gives the record a revision after that of `earlier`.
    pub fn next_revision(mut self, earlier: Option<&Self>) -> Self {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let next = earlier.map_or(0, |it| it.revision.saturating_add(1));
        self.revision = next.max(now.try_into().unwrap_or(0));
        self
    }
}
