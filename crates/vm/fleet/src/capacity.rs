//! Chooses a VM's context and slots, as far as memory allows.

use std::sync::Arc;

use control::GpuInfo;
use home::Target;
use plan::Capacity;
use vmm::gpu::Effort;
use vmm::{Error, Footprint, Footprints};

use crate::model_sizes::ModelSizes;
use crate::room::{Room, evictable, gpu_bytes, holders};
use crate::vm::StartReason;
use crate::{Fleet, Vm, gpu_memory};

/// What a VM is to start with.
#[derive(Clone, Debug)]
pub struct Allotment {
    pub footprint: Footprint,
    /// The GPU, with the free bytes that `footprint` was planned for.
    pub gpu: Option<GpuInfo>,
}

/// The allotment of a VM that is about to start. It blocks.
pub fn for_start(fleet: &Fleet, vm: &Vm) -> Result<Allotment, Error> {
    let target = &vm.target;
    let footprints = |vm: &Vm, gpu: &Option<GpuInfo>| {
        let snapshots = fleet.snapshots_for(&vm.target, &vm.reason);
        (fleet.launcher).footprints(fleet.home(), &vm.target, &snapshots, gpu.as_ref())
    };
    let mut gpu = gpu_memory::measure(fleet, target, Effort::Prepare)?;
    let mut own = footprints(vm, &gpu)?;
    // The VMs that `serve` starts must fit together, so the first leaves room for the others.
    let waits = |other: &Arc<Vm>| {
        let is_given = other.reason == StartReason::Command && other.target.clone.is_none();
        is_given
            && other.footprint.get().is_none()
            && !other.has_ended()
            && other.target.id() != target.id()
    };
    let least = |other: Arc<Vm>| {
        let gpu = gpu_memory::cached(fleet, &other.target, Effort::Look).ok()?;
        let mut least = footprints(&other, &gpu).ok()?.least();
        if other.target.shares_weights(target) && own.least().gpu_shared_bytes > 0 {
            least.gpu_bytes -= least.gpu_shared_bytes;
        }
        Some(least)
    };
    let mut held_back = HeldBack::default();
    for other in fleet.vms().into_iter().filter(waits).filter_map(least) {
        held_back.bytes = held_back.bytes.saturating_add(other.bytes);
        held_back.gpu_bytes += if other.is_split { 0 } else { other.gpu_bytes };
    }
    let taken = taken_on_gpu(fleet, vm, own.least(), held_back);
    if let Some(info) = gpu.as_mut().filter(|_| taken > 0) {
        info.free_bytes = info.free_bytes.saturating_sub(taken);
        own = footprints(vm, &gpu)?;
    }
    let falls_back =
        |gpu: &mut _| (fleet.launcher).falls_back(fleet.home(), target, gpu, own.least().is_split);
    if gpu.take_if(falls_back).is_some() {
        own = footprints(vm, &gpu)?;
    }
    if let Some(most) = fleet.clone_options(&target.id()).capacity {
        let is_within =
            |it: &Footprint| it.capacity.ctx <= most.ctx && it.capacity.parallel <= most.parallel;
        own.0.drain(..own.0.iter().position(is_within).unwrap_or(0));
    }
    let cached_slots = fleet.open_prompts(target).slots();
    let footprint = choose(fleet, target, &vm.reason, &own, held_back, cached_slots);
    Ok(Allotment { footprint, gpu })
}

/// The memory that is left for VMs that have yet to start.
#[derive(Clone, Copy, Debug, Default)]
struct HeldBack {
    bytes: u64,
    gpu_bytes: u64,
}

/// The GPU's memory that `vm` does without, by leaving layers on the CPU. Only a VM that is split even
/// when it is alone, or that has `--force`, makes do with what those that stay leave.
fn taken_on_gpu(fleet: &Fleet, vm: &Vm, least: Footprint, held_back: HeldBack) -> u64 {
    let (mut staying, is_forced) = (holders(fleet), vm.target.settings.force);
    if vm.reason.may_evict() {
        staying = evictable(fleet, &staying).1;
    }
    // The VM that is being replaced will go, and its successor would keep the poorer split.
    staying.retain(|other| other.target.id() != vm.target.id());
    match least.is_split || is_forced {
        true => gpu_bytes(fleet, &staying, |it| it) + held_back.gpu_bytes,
        false => 0,
    }
}

/// Chooses among `footprints`, and leaves what is `held_back`. Other VMs are evicted for a longer context,
/// but not for more slots.
fn choose(
    fleet: &Fleet,
    target: &Target,
    reason: &StartReason,
    footprints: &Footprints,
    held_back: HeldBack,
    cached_slots: Option<u16>,
) -> Footprint {
    let others = holders(fleet);
    let room = Room::beside(fleet, &others);
    let (_, kept) = evictable(fleet, &others);
    let least = footprints.least();
    let fits_beside_all = room.fits(target, least, &others);
    let fits = |footprint: Footprint, vms: &[Arc<Vm>]| {
        room.fits(
            target,
            footprint.plus(held_back.bytes, held_back.gpu_bytes),
            vms,
        )
    };
    let chosen = footprints.choose(|footprint, spare| {
        let has_more_slots = footprint.capacity.parallel > least.capacity.parallel;
        let evicts = reason.may_evict() && !(has_more_slots && fits_beside_all);
        let staying = if evicts { &kept } else { &others };
        // A VM that is being replaced needs its memory only until its successor has started.
        let mut lasting = staying.clone();
        lasting.retain(|other| other.target.id() != target.id());
        let gpu_spare = footprint.gpu_bytes.saturating_sub(least.gpu_bytes);
        fits(footprint, staying) && fits(footprint.plus(spare, gpu_spare), &lasting)
    });
    // A change of the number of slots loses the cached prompts, which one slot more or less is not worth.
    let keeps_prompts = |it: &Footprint| {
        let Capacity { ctx, parallel } = it.capacity;
        Some(parallel) == cached_slots
            && ctx == chosen.capacity.ctx
            && parallel.abs_diff(chosen.capacity.parallel) == 1
            && fits(*it, &others)
    };
    footprints
        .0
        .iter()
        .copied()
        .find(keeps_prompts)
        .unwrap_or(chosen)
}

impl Fleet {
    /// The most tokens that one request to `target` may have, in its VM or in one that would start now.
    /// `None` if its model cannot be read. It blocks.
    pub fn context_length(&self, target: &Target) -> Option<u64> {
        let sizes = self.sizes_of(target)?;
        let running = self.table.lock().current(&target.id(), None);
        let running = running.filter(|vm| !vm.has_ended() && !vm.target.is_outdated_by(target));
        let expected = || {
            choose(
                self,
                target,
                &StartReason::Request,
                &sizes.footprints,
                HeldBack::default(),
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
            sizes
                .trained
                .filter(|&it| it > 0 && !is_stretched)
                .map_or(ctx, |it| it.min(ctx)),
        )
    }

    fn sizes_of(&self, target: &Target) -> Option<Arc<ModelSizes>> {
        let sources = self.snapshots_for(target, &StartReason::Request);
        let snapshots = Vec::from_iter(sources.iter().map(|source| source.path.exists()));
        let old = self.model_sizes.0.lock().get(&target.id()).cloned();
        if let Some(old) =
            old.filter(|old| !old.target.is_outdated_by(target) && old.snapshots == snapshots)
        {
            return Some(old);
        }
        let gpu = gpu_memory::cached(self, target, Effort::Look).ok()?;
        let sizes = Arc::new(ModelSizes {
            target: target.clone(),
            snapshots,
            trained: target.model.header().ok()?.context_length(),
            footprints: self
                .launcher
                .footprints(self.home(), target, &sources, gpu.as_ref())
                .ok()?,
        });
        self.model_sizes
            .0
            .lock()
            .insert(target.id(), Arc::clone(&sizes));
        Some(sizes)
    }
}
