//! Chooses a VM's context and slots, as far as memory allows.

use std::collections::HashMap;
use std::sync::Arc;

use home::Target;
use parking_lot::Mutex;
use plan::Capacity;
use vmm::gpu::Effort;
use vmm::{Error, Footprint, Footprints};

use crate::room::{Room, evictable, holders};
use crate::vm::StartReason;
use crate::{Fleet, Vm};

/// The footprint of a VM that is about to start. It blocks.
pub fn for_start(fleet: &Fleet, vm: &Vm) -> Result<Footprint, Error> {
    let target = &vm.target;
    let footprints = |vm: &Vm, effort| {
        let snapshots = fleet.snapshots_for(&vm.target, &vm.reason);
        fleet
            .launcher
            .footprints(fleet.home(), &vm.target, &snapshots, effort)
    };
    let mut own = footprints(vm, Effort::Prepare)?;
    if let Some(most) = fleet.clone_options(&target.id()).capacity {
        let is_within =
            |it: &Footprint| it.capacity.ctx <= most.ctx && it.capacity.parallel <= most.parallel;
        own.0.drain(..own.0.iter().position(is_within).unwrap_or(0));
    }
    // The VMs that `serve` starts must fit together, so the first leaves room for the others.
    let waits = |other: &Arc<Vm>| {
        let is_given = other.reason == StartReason::Command && other.target.clone.is_none();
        is_given
            && other.footprint.get().is_none()
            && !other.has_ended()
            && other.target.id() != target.id()
    };
    let waiting = fleet.vms().into_iter().filter(waits);
    let least =
        waiting.filter_map(|other| Some(footprints(&other, Effort::Look).ok()?.least().bytes));
    Ok(choose(
        fleet,
        target,
        &vm.reason,
        &own,
        least.fold(0, u64::saturating_add),
        fleet.open_prompts(target).slots(),
    ))
}

/// Chooses among `footprints`, and leaves `wanted` bytes for VMs that have yet to start. Other VMs are
/// evicted for a longer context, but not for more slots.
fn choose(
    fleet: &Fleet,
    target: &Target,
    reason: &StartReason,
    footprints: &Footprints,
    wanted: u64,
    cached_slots: Option<u16>,
) -> Footprint {
    let others = holders(fleet);
    let room = Room::beside(fleet, &others);
    let (_, kept) = evictable(fleet, &others);
    let least = footprints.least();
    let fits_beside_all = room.shortfall(target, least, 0, &others).is_none();
    let chosen = footprints.choose(|footprint, spare| {
        let has_more_slots = footprint.capacity.parallel > least.capacity.parallel;
        let evicts = reason.may_evict() && !(has_more_slots && fits_beside_all);
        let staying = if evicts { &kept } else { &others };
        // A VM that is being replaced needs its memory only until its successor has started.
        let mut lasting = staying.clone();
        lasting.retain(|other| other.target.id() != target.id());
        room.shortfall(target, footprint, wanted, staying).is_none()
            && room
                .shortfall(target, footprint, wanted.saturating_add(spare), &lasting)
                .is_none()
    });
    // A change of the number of slots loses the cached prompts, which one slot more or less is not worth.
    let keeps_prompts = |it: &Footprint| {
        let Capacity { ctx, parallel } = it.capacity;
        Some(parallel) == cached_slots
            && ctx == chosen.capacity.ctx
            && parallel.abs_diff(chosen.capacity.parallel) == 1
            && room.shortfall(target, *it, wanted, &others).is_none()
    };
    footprints
        .0
        .iter()
        .copied()
        .find(keeps_prompts)
        .unwrap_or(chosen)
}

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
    /// The most tokens that one request to `target` may have, in its VM or in one that would start now.
    /// `None` if its model cannot be read. It blocks.
    pub fn context_length(&self, target: &Target) -> Option<u64> {
        let known = self.known(target)?;
        let running = self.table.lock().current(&target.id(), None);
        let running = running.filter(|vm| !vm.has_ended() && !vm.target.is_outdated_by(target));
        let expected = || {
            choose(
                self,
                target,
                &StartReason::Request,
                &known.footprints,
                0,
                None,
            )
            .capacity
        };
        let ctx = u64::from(
            running
                .and_then(|vm| vm.capacity())
                .unwrap_or_else(expected)
                .ctx,
        );
        // llama-server gives no request more than the model was trained for, unless YaRN stretches that.
        let is_stretched = target
            .settings
            .flags
            .iter()
            .any(|flag| flag.contains("yarn"));
        Some(
            known
                .trained
                .filter(|&it| it > 0 && !is_stretched)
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
