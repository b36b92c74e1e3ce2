//! Finds memory for a VM that is about to start, by evicting others if need be.

use std::sync::Arc;

use futures_util::future::select_all;
use home::Target;
use plan::HostMemory;
use plan::units::show;
use platform::Resident;
use vmm::{Error, Footprint, blocking};

use crate::vm::{AfterDrain, StartReason};
use crate::{Fleet, Vm};

/// Ends when `vm` may start. VMs get their memory in the order in which they ask.
pub async fn reserve(fleet: &Arc<Fleet>, vm: &Arc<Vm>) -> Result<(), Error> {
    let (_turn, name) = (fleet.memory_queue.lock().await, vm.target.name());
    let (its_fleet, its_vm) = (fleet.clone(), vm.clone());
    let footprint = blocking(move || footprint(&its_fleet, &its_vm)).await?;
    loop {
        let mut others = fleet.vms();
        others.retain(|other| other.footprint.get().is_some() && !other.has_ended());
        let (its_fleet, its_vm, its_others) = (fleet.clone(), vm.clone(), others.clone());
        let Some(victim) =
            blocking(move || try_reserve(&its_fleet, &its_vm, footprint, &its_others)).await?
        else {
            return Ok(());
        };
        victim.drain(AfterDrain::Suspend, &format!("{name} needs its memory"));
        select_all(others.iter().map(|other| Box::pin(other.ended()))).await;
    }
}

/// The memory that `vm` needs. It fails while the host is under pressure.
fn footprint(fleet: &Fleet, vm: &Vm) -> Result<Footprint, Error> {
    let (target, name) = (&vm.target, vm.target.name());
    // A VM that has crashed only takes back what it had.
    let is_exempt = target.settings.force || vm.reason == StartReason::Restart;
    if let Some(sign) = fleet.pressure().filter(|_| !is_exempt) {
        let cause = format!("{name} is not started, as {sign}; free some memory, or use --force");
        return Err(Error::NoRoom(cause));
    }
    fleet.launcher.footprint(fleet.home(), target)
}

/// Gives `vm` its memory, or else returns the one of `others` that has to be evicted first.
fn try_reserve(
    fleet: &Fleet,
    vm: &Vm,
    footprint: Footprint,
    others: &[Arc<Vm>],
) -> Result<Option<Arc<Vm>>, Error> {
    let (target, name) = (&vm.target, vm.target.name());
    let (room, held) = (fleet.launcher.host_memory(), Usage::of(others));
    // What is lacking if only `kept` stay.
    let shortfall = |kept: &[Arc<Vm>]| {
        let (needs, planned) = (added(footprint, target, kept), Usage::of(kept).planned);
        let freed = held.planned.saturating_sub(planned);
        let on_host = || {
            let used = room?
                .used_bytes
                .saturating_add(held.untouched)
                .saturating_sub(freed);
            past_host(
                HostMemory {
                    used_bytes: used,
                    ..room?
                },
                name,
                needs,
            )
        };
        past_limit(fleet.config.memory_limit, name, needs, planned).or_else(on_host)
    };
    if let Some(cause) = shortfall(others) {
        // A VM that is being replaced stays until its successor has started.
        let all = fleet.vms();
        let is_being_replaced = |vm: &Vm| {
            all.iter()
                .any(|it| it.is_candidate() && it.target.id() == vm.target.id())
        };
        let (evictable, kept): (Vec<_>, Vec<_>) = others.iter().cloned().partition(|other| {
            other.demand().draining.is_some()
                || !(other.target.stays_up() || is_being_replaced(other))
        });
        let least_wanted = evictable.into_iter().min_by_key(|other| {
            let demand = other.demand();
            (
                demand.draining.is_none(),
                demand.requests > 0,
                demand.last_used,
            )
        });
        // Nothing is evicted for a VM that would not fit even then.
        let may_evict = matches!(
            vm.reason,
            StartReason::Request | StartReason::Replacement(_)
        );
        match least_wanted.filter(|_| may_evict && shortfall(&kept).is_none()) {
            Some(victim) => return Ok(Some(victim)),
            // `--force` lifts the refusal, but room is still made where it can be.
            None if target.settings.force => {}
            None => return Err(Error::NoRoom(cause)),
        }
    }
    vm.footprint.get_or_init(|| footprint);
    Ok(None)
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
