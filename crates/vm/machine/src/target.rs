//! What a VM is started from.

use std::sync::Arc;

use models::Model;

use crate::named::Record;
use crate::{DriverKind, Settings};

#[derive(Clone, Debug)]
pub struct Target {
    pub model: Model,
    pub settings: Settings,
    /// If it is a named VM, and not just a model.
    pub record: Option<Arc<Record>>,
}

impl Target {
    pub fn new(model: Model, settings: Settings) -> Self {
        Self {
            model,
            settings,
            record: None,
        }
    }

    pub fn name(&self) -> &str {
        self.record
            .as_ref()
            .map_or(&self.model.name, |record| &record.name)
    }

    /// It is never idled or evicted.
    pub fn autostarts(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.autostart)
    }

    /// Whether their VMs map the same files in the same way.
    pub(crate) fn shares_weights(&self, other: &Self) -> bool {
        let way = |it: &Settings| {
            (
                it.driver.has_device(),
                it.repacks(),
                it.device,
                it.cpu_kernels(),
            )
        };
        // A macOS guest reads them into its own memory.
        [self, other]
            .iter()
            .all(|it| it.settings.driver != DriverKind::Lume)
            && self.model.path == other.model.path
            && way(&self.settings) == way(&other.settings)
    }

    pub(crate) fn revision(&self) -> Option<u64> {
        self.record.as_ref().map(|record| record.revision)
    }

    /// Whether their name has come to stand for `other`.
    pub(crate) fn is_outdated_by(&self, other: &Self) -> bool {
        match (self.revision(), other.revision()) {
            // A request may have read the record just before it changed.
            (Some(ours), Some(theirs)) => ours < theirs,
            (None, None) => self.model.path != other.model.path,
            _ => true,
        }
    }
}
