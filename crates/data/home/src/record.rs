//! A named VM's record: its pinned model, engine and environment, and its settings.

use std::time::UNIX_EPOCH;

use files::Format;
use models::Model;
use serde::{Deserialize, Serialize};

use crate::environment::relocate_model;
use crate::{Environment, Error, Home, PinnedModel, Settings, pins};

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
    #[serde(default)]
    pub environment: Environment,
    pub autostart: bool,
    /// The remote that answers when the VM cannot.
    pub fallback: Option<String>,
    /// The VM in Lume's store that a macOS guest is cloned from, in place of its image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<String>,
    /// The record before the latest change, for `vm undo`. It has no previous one itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<Box<Self>>,
}

impl Record {
    pub fn new(
        home: &Home,
        name: &str,
        model: PinnedModel,
        settings: Settings,
    ) -> Result<Self, Error> {
        Ok(Self {
            version: FORMAT.version,
            name: name.into(),
            revision: 0,
            model: model.model,
            model_sha256: model.sha256,
            engine: pins::engine(home, &settings)?,
            settings,
            environment: Environment::default(),
            autostart: false,
            fallback: None,
            disk: None,
            previous: None,
        })
    }

    pub fn without_disk(self) -> Self {
        Self { disk: None, ..self }
    }

    pub fn without_previous(&self) -> Self {
        Self {
            previous: None,
            ..self.clone()
        }
    }

    /// Pins the engine that the settings name.
    pub fn pin_engine(&mut self, home: &Home) -> Result<(), Error> {
        self.engine = pins::engine(home, &self.settings)?;
        Ok(())
    }

    /// How the engine now differs from the pinned one.
    pub fn engine_drift(&self, home: &Home) -> Result<Option<String>, Error> {
        let (then, now) = (&self.engine, pins::engine(home, &self.settings)?);
        Ok((now != *then).then(|| format!("the engine was {then}, and is now {now}")))
    }

    /// Finds the pinned files in the store by their hashes, so a home may be moved.
    pub fn relocate(mut self, home: &Home) -> Self {
        // A file outside the store may have been moved, and its model pulled again from there.
        if !self.model.path.exists()
            && let Ok(Some(model)) = home.store.get(&self.model.name)
            && home.store.hash_of_blob(&model.path).is_none()
        {
            self.model = model;
        }
        self.with_blobs(home)
    }

    /// Points each file at the blob with its hash, if the store has that.
    pub fn with_blobs(mut self, home: &Home) -> Self {
        relocate_model(&home.store, &mut self.model, &self.model_sha256);
        self.environment.relocate(&home.store);
        self
    }

    /// Whether restoring either record would give the same VM.
    pub fn pins_the_same(&self, other: &Self) -> bool {
        (&self.model_sha256, &self.engine, &self.disk)
            == (&other.model_sha256, &other.engine, &other.disk)
            && (&self.settings, &self.environment) == (&other.settings, &other.environment)
    }

    /// Makes the record the one after `earlier`.
    pub fn next_revision(mut self, earlier: Option<&Self>) -> Self {
        self.previous = earlier.map(|it| it.without_previous().into());
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let next = earlier.map_or(0, |it| it.revision.saturating_add(1));
        self.revision = next.max(now.try_into().unwrap_or(0));
        self
    }
}
