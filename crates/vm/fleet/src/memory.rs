//! Finds memory for a VM that is about to start: from cached prompts, and by evicting others if need be.

use std::sync::Arc;

use futures_util::future::select_all;
use home::Target;
use plan::units::show;
use plan::{Capacity, HostMemory};
use platform::Resident;
use vmm::gpu::Effort;
use vmm::{Error, Footprint, Footprints, blocking};

use crate::vm::{AfterDrain, StartReason};
use crate::{Fleet, Vm};

/// Ends when `vm` may start, and returns its footprint. VMs get their memory in the order in which they ask.
pub async fn reserve(fleet: &Arc<Fleet>, vm: &Arc<Vm>) -> Result<Footprint, Error> {
    let (_turn, name) = (fleet.memory_queue.lock().await, vm.target.name());
    let (its_fleet, its_vm) = (fleet.clone(), vm.clone());
    let footprint = blocking(move || footprint(&its_fleet, &its_vm)).await?;
    loop {
        let others = holders(fleet);
        let (its_fleet, its_vm, its_others) = (fleet.clone(), vm.clone(), others.clone());
        let Some(victim) =
            blocking(move || try_reserve(&its_fleet, &its_vm, footprint, &its_others)).await?
        else {
            return Ok(footprint);
        };
        victim.drain(AfterDrain::Suspend, &format!("{name} needs its memory"));
        select_all(others.iter().map(|other| Box::pin(other.ended()))).await;
    }
}

/// The capacity that a request for `target` would start its VM with now. It blocks.
pub fn expected_capacity(fleet: &Fleet, target: &Target, footprints: &Footprints) -> Capacity {
    choose(fleet, target, &StartReason::Request, footprints, 0).capacity
}

/// Takes cached prompts out of memory until they fit beside the VMs, once those are full. They may have
/// half of the host's memory that is then left, so that there is always room to save one more. It blocks.
pub fn fit_prompts(fleet: &Fleet) {
    let held = Usage::of(&holders(fleet));
    let cached = fleet.prompts.memory_bytes();
    let on_host = fleet.launcher.host_memory().map(|room| {
        let used = room
            .used_bytes
            .saturating_sub(cached)
            .saturating_add(held.untouched);
        room.limit().saturating_sub(used) / 2
    });
    let by_limit = fleet
        .config
        .memory_limit
        .map(|limit| limit.saturating_sub(held.planned));
    if let Some(room) = on_host.into_iter().chain(by_limit).min() {
        fleet.prompts.spill_to(room);
    }
}

/// The VMs that have memory.
fn holders(fleet: &Fleet) -> Vec<Arc<Vm>> {
    let mut vms = fleet.vms();
    vms.retain(|vm| vm.footprint.get().is_some() && !vm.has_ended());
    vms
}

/// The footprint that `vm` is to have. It fails while the host is under pressure.
fn footprint(fleet: &Fleet, vm: &Vm) -> Result<Footprint, Error> {
    let (target, name) = (&vm.target, vm.target.name());
    // A VM that has crashed only takes back what it had.
    let is_exempt = target.settings.force || vm.reason == StartReason::Restart;
    if let Some(sign) = fleet.pressure().filter(|_| !is_exempt) {
        let cause = format!("{name} is not started, as {sign}; free some memory, or use --force");
        return Err(Error::NoRoom(cause));
    }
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
) -> Footprint {
    let others = holders(fleet);
    let room = Room::beside(fleet, &others);
    let (_, kept) = evictable(fleet, &others);
    let least = footprints.least();
    let fits_beside_all = room.shortfall(target, least, 0, &others).is_none();
    footprints.choose(|footprint, spare| {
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
    })
}

/// Gives `vm` its memory, or else returns the one of `others` that has to be evicted first.
fn try_reserve(
    fleet: &Fleet,
    vm: &Vm,
    footprint: Footprint,
    others: &[Arc<Vm>],
) -> Result<Option<Arc<Vm>>, Error> {
    let (target, room) = (&vm.target, Room::beside(fleet, others));
    if let Some(cause) = room.shortfall(target, footprint, 0, others) {
        let (evictable, kept) = evictable(fleet, others);
        let least_wanted = evictable.into_iter().min_by_key(|other| {
            let demand = other.demand();
            (
                demand.draining.is_none(),
                demand.requests > 0,
                demand.last_used,
            )
        });
        // Nothing is evicted for a VM that would not fit even then.
        let helps = vm.reason.may_evict() && room.shortfall(target, footprint, 0, &kept).is_none();
        match least_wanted.filter(|_| helps) {
            Some(victim) => return Ok(Some(victim)),
            // `--force` lifts the refusal, but room is still made where it can be.
            None if target.settings.force => {}
            None => return Err(Error::NoRoom(cause)),
        }
    }
    vm.footprint.get_or_init(|| footprint);
    fit_prompts(fleet);
    Ok(None)
}

/// Splits `vms` into those that may be evicted, and those that stay.
fn evictable(fleet: &Fleet, vms: &[Arc<Vm>]) -> (Vec<Arc<Vm>>, Vec<Arc<Vm>>) {
    // A VM that is being replaced stays until its successor has started.
    let all = fleet.vms();
    let is_being_replaced = |vm: &Vm| {
        all.iter()
            .any(|it| it.is_candidate() && it.target.id() == vm.target.id())
    };
    vms.iter().cloned().partition(|vm| {
        vm.demand().draining.is_some() || !(vm.target.stays_up() || is_being_replaced(vm))
    })
}

/// The memory that a new VM could have. Cached prompts give way, so theirs counts as free.
struct Room {
    host: Option<HostMemory>,
    limit: Option<u64>,
    held: Usage,
}

impl Room {
    fn beside(fleet: &Fleet, others: &[Arc<Vm>]) -> Self {
        let without_prompts = |host: HostMemory| HostMemory {
            used_bytes: host.used_bytes.saturating_sub(fleet.prompts.memory_bytes()),
            ..host
        };
        Self {
            host: fleet.launcher.host_memory().map(without_prompts),
            limit: fleet.config.memory_limit,
            held: Usage::of(others),
        }
    }

    /// What is lacking for a VM and for `more` bytes, if only `kept` stay.
    fn shortfall(
        &self,
        target: &Target,
        footprint: Footprint,
        more: u64,
        kept: &[Arc<Vm>],
    ) -> Option<String> {
        let (name, planned) = (target.name(), Usage::of(kept).planned);
        let needs = added(footprint, target, kept).saturating_add(more);
        let on_host = || {
            let (host, freed) = (self.host?, self.held.planned.saturating_sub(planned));
            let used_bytes = host
                .used_bytes
                .saturating_add(self.held.untouched)
                .saturating_sub(freed);
            past_host(HostMemory { used_bytes, ..host }, name, needs)
        };
        past_limit(self.limit, name, needs, planned).or_else(on_host)
    }
}

/// The memory that a VM of `target` adds. Weights that one of `others` has mapped cost nothing more.
fn added(footprint: Footprint, target: &Target, others: &[Arc<Vm>]) -> u64 {
    let is_shared = others
        .iter()
        .any(|other| other.target.shares_weights(target));
    footprint.bytes - if is_shared { footprint.shared_bytes } else { 0 }
}

/// The memory that VMs need together.
#[derive(Default)]
struct Usage {
    planned: u64,
    /// The part of `planned` that is not resident yet. A KV cache takes its pages as it fills.
    untouched: u64,
}

impl Usage {
    fn of(vms: &[Arc<Vm>]) -> Self {
        let mut usage = Self::default();
        for (index, vm) in vms.iter().enumerate() {
            let Some(&footprint) = vm.footprint.get() else {
                continue;
            };
            let planned = added(footprint, &vm.target, &vms[..index]);
            let processes = Vec::from_iter(vm.instance.pids().into_iter().filter_map(Resident::of));
            let mut resident: u64 = processes.iter().map(|it| it.all).sum();
            // The first process is the one that maps the weights.
            if let Some(device) = processes.first().filter(|_| planned < footprint.bytes) {
                resident -= device.files.unwrap_or(0).min(device.all);
            }
            usage.planned = usage.planned.saturating_add(planned);
            usage.untouched = usage
                .untouched
                .saturating_add(planned.saturating_sub(resident));
        }
        usage
    }
}

fn past_limit(limit: Option<u64>, name: &str, needs: u64, held: u64) -> Option<String> {
    let limit = limit.filter(|&limit| needs.saturating_add(held) > limit)?;
    let [needs, held, limit] = [needs, held, limit].map(show);
    Some(format!(
        "{name} needs {needs} of memory, other VMs hold {held}, and memory_limit in config.toml is {limit}; \
         raise that, or use a smaller model or --ctx"
    ))
}

/// Refuses a start that would take the host, or our cgroup, past 90% of its memory.
fn past_host(room: HostMemory, name: &str, needs: u64) -> Option<String> {
    let whose = if room.is_cgroup {
        "this cgroup's limit"
    } else {
        "the host's"
    };
    let [shown, used, limit] = [needs, room.used_bytes, room.limit()].map(show);
    (needs > room.free()).then(|| format!(
        "{name} needs {shown} of memory, and {used} is in use; together they pass {limit}, which is 90% of {whose}. \
         Stop something else, lower --ctx or --parallel, choose a quantisation with `nearmetal plan`, \
         or start it anyway with --force"
    ))
}
