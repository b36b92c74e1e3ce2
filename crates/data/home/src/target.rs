//! The description that a VM is started from.

use std::path::Path;
use std::sync::Arc;

use files::Lock;
use models::gguf::Header;
use models::{Model, Task};
use plan::ModelProfile;

use crate::{DriverKind, Environment, Error, Record, Settings};

#[derive(Clone, Debug)]
pub struct Target {
    pub model: Model,
    pub settings: Settings,
    pub environment: Arc<Environment>,
    /// The record of a named VM. A plain model has none.
    pub record: Option<Arc<Record>>,
    /// The number of a clone: a copy for one command's own use, which never changes the original.
    pub clone: Option<u32>,
}

impl From<Record> for Target {
    fn from(record: Record) -> Self {
        let plain = Self::new(record.model.clone(), record.settings.clone());
        Self {
            environment: record.environment.clone().into(),
            record: Some(Arc::new(record)),
            ..plain
        }
    }
}

impl Target {
    pub fn new(model: Model, settings: Settings) -> Self {
        Self {
            model,
            settings,
            environment: Arc::default(),
            record: None,
            clone: None,
        }
    }

    /// The same model and environment with other settings, and so no longer a named VM.
    pub fn with_settings(&self, settings: Settings) -> Self {
        Self {
            environment: Arc::clone(&self.environment),
            ..Self::new(self.model.clone(), settings)
        }
    }

    /// All the files that the VM reads, each with its SHA-256 if a record pins that.
    pub fn files(&self) -> impl Iterator<Item = (&Path, Option<&str>)> {
        let mut pins = self.record.iter().flat_map(|it| &it.model_sha256);
        let model = self.model.files();
        let model = model.map(move |path| (path, pins.next().map(String::as_str)));
        model.chain(
            self.environment
                .files()
                .map(|(path, pin)| (path, Some(pin))),
        )
    }

    /// Locks the files against `rm` and `prune`, in every process, until the locks drop.
    pub fn lock_files(&self) -> Result<Vec<Lock>, Error> {
        let hold = |(path, _): (&Path, _)| {
            Lock::share(path)?.ok_or_else(|| Error::FileLost {
                name: self.name().into(),
                path: path.into(),
            })
        };
        self.files().map(hold).collect()
    }

    /// The sizes of the model, which has this `header`, with its adapter and its draft model.
    pub fn profile(&self, header: &Header) -> Result<ModelProfile, Error> {
        let mut profile = ModelProfile::new(&self.model, header);
        if let Some(lora) = &self.environment.lora {
            profile.add_adapter(files::size(&lora.path)?);
        }
        if let Some(draft) = self.environment.draft_model() {
            profile.set_draft(ModelProfile::new(draft, &draft.header()?));
        }
        Ok(profile)
    }

    /// The name that users and the ledger see.
    pub fn name(&self) -> &str {
        self.record
            .as_ref()
            .map_or(&self.model.name, |record| &record.name)
    }

    /// The name that is unique in a fleet. It differs from [`name`](Self::name) only for a clone.
    pub fn id(&self) -> String {
        let name = self.name();
        self.clone
            .map_or_else(|| name.into(), |number| format!("{name}#{number}"))
    }

    /// Whether the target's VM does `task`: the model's own, or one that llama-server's flags have turned on.
    pub fn serves(&self, task: Task) -> bool {
        let flags: &[&str] = match task {
            Task::Generation => &[],
            Task::Embedding => &["--embedding", "--embeddings"],
            Task::Reranking => &["--rerank", "--reranking"],
        };
        task == self.model.task
            || self
                .settings
                .flags
                .iter()
                .any(|flag| flags.contains(&flag.as_str()))
    }

    pub fn autostarts(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.autostart)
    }

    /// Whether the target's VM is exempt from idling and eviction.
    pub fn stays_up(&self) -> bool {
        self.autostarts() || self.clone.is_some()
    }

    /// Whether the two targets' VMs map the same files in the same way.
    pub fn shares_weights(&self, other: &Self) -> bool {
        let mapping = |it: &Settings| {
            (
                it.driver.has_device(),
                it.repacks(),
                it.device,
                it.cpu_kernels(),
            )
        };
        // A macOS guest reads the weights into its own memory.
        ![self.settings.driver, other.settings.driver].contains(&DriverKind::Lume)
            && self.model.path == other.model.path
            && mapping(&self.settings) == mapping(&other.settings)
    }

    pub fn revision(&self) -> Option<u64> {
        self.record.as_ref().map(|record| record.revision)
    }

    /// Whether this target's name has come to stand for `other`.
    pub fn is_outdated_by(&self, other: &Self) -> bool {
        match (self.revision(), other.revision()) {
            // A request may have read the record just before it changed.
            (Some(ours), Some(theirs)) => ours < theirs,
            (None, None) => self.model.path != other.model.path,
            _ => true,
        }
    }
}
