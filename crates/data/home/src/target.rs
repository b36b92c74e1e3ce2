//! The description that a VM is started from.

use std::sync::Arc;

use models::{Model, Task};

use crate::{DriverKind, Record, Settings};

#[derive(Clone, Debug)]
pub struct Target {
    pub model: Model,
    pub settings: Settings,
    /// The record of a named VM. A plain model has none.
    pub record: Option<Arc<Record>>,
    /// The number of a clone: a copy for one command's own use, which never changes the original.
    pub clone: Option<u32>,
}

impl From<Record> for Target {
    fn from(record: Record) -> Self {
        let plain = Self::new(record.model.clone(), record.settings.clone());
        Self {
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
            record: None,
            clone: None,
        }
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
