//! The context that a target has, or would have if a request started its VM now.

use std::collections::HashMap;
use std::sync::Arc;

use home::Target;
use parking_lot::Mutex;
use vmm::Footprints;
use vmm::gpu::Effort;

use crate::vm::StartReason;
use crate::{Fleet, memory};

/// What has been read of each target's model. Clients list the models often, and a header is megabytes.
#[derive(Debug, Default)]
pub(crate) struct Contexts(Mutex<HashMap<String, Arc<Known>>>);

#[derive(Debug)]
struct Known {
    target: Target,
    /// Which of its snapshots existed.
    snapshots: Vec<bool>,
    trained: Option<u64>,
    footprints: Footprints,
}

impl Fleet {
    /// The most tokens that one request to `target` may have. `None` if its model cannot be read. It blocks.
    pub fn context_length(&self, target: &Target) -> Option<u64> {
        let known = self.known(target)?;
        let running = self.table.lock().current(&target.id(), None);
        let running = running.filter(|vm| !vm.has_ended() && !vm.target.is_outdated_by(target));
        let expected = || memory::expected_capacity(self, target, &known.footprints);
        let ctx = u64::from(
            running
                .and_then(|vm| vm.capacity())
                .unwrap_or_else(expected)
                .ctx,
        );
        // llama-server gives no request more than the model was trained for.
        Some(
            known
                .trained
                .filter(|&it| it > 0)
                .map_or(ctx, |it| it.min(ctx)),
        )
    }

    fn known(&self, target: &Target) -> Option<Arc<Known>> {
        let sources = self.snapshots_for(target, &StartReason::Request);
        let snapshots = Vec::from_iter(sources.iter().map(|source| source.path.exists()));
        let old = self.contexts.0.lock().get(&target.id()).cloned();
        if let Some(old) =
            old.filter(|old| !old.target.is_outdated_by(target) && old.snapshots == snapshots)
        {
            return Some(old);
        }
        let known = Arc::new(Known {
            target: target.clone(),
            snapshots,
            trained: target.model.header().ok()?.context_length(),
            footprints: self
                .launcher
                .footprints(self.home(), target, &sources, Effort::Look)
                .ok()?,
        });
        self.contexts
            .0
            .lock()
            .insert(target.id(), Arc::clone(&known));
        Some(known)
    }
}
