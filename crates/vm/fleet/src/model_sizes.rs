//! What has been read of each target's model. Clients list the models often, and a header is megabytes.

use std::collections::HashMap;
use std::sync::Arc;

use home::Target;
use parking_lot::Mutex;
use vmm::Footprints;

#[derive(Debug, Default)]
pub(crate) struct ModelSizeCache(pub Mutex<HashMap<String, Arc<ModelSizes>>>);

#[derive(Debug)]
pub(crate) struct ModelSizes {
    pub target: Target,
    /// Which of its snapshots existed.
    pub snapshots: Vec<bool>,
    pub trained: Option<u64>,
    pub footprints: Footprints,
}
