//! Finds memory for a VM that is about to start: from cached prompts, and by evicting others if need be.

use std::sync::Arc;

use futures_util::future::select_all;
use vmm::{Error, Footprint, blocking};

use crate::capacity::Allotment;
use crate::room::{Room, evictable, holders};
use crate::vm::{AfterDrain, StartReason};
use crate::{Fleet, Vm, capacity};

/// Ends when `vm` may start, and returns its allotment. VMs get their memory in the order in which they ask.
pub async fn reserve(fleet: &Arc<Fleet>, vm: &Arc<Vm>) -> Result<Allotment, Error> {
    let (_turn, name) = (fleet.memory_queue.lock().await, vm.target.name());
    let plan = || {
        let (its_fleet, its_vm) = (fleet.clone(), vm.clone());
        blocking(move || allotment(&its_fleet, &its_vm))
    };
    let mut allotment = plan().await?;
    loop {
        let (others, footprint) = (holders(fleet), allotment.footprint);
        let (its_fleet, its_vm, its_others) = (fleet.clone(), vm.clone(), others.clone());
        let Some(victim) =
            blocking(move || try_reserve(&its_fleet, &its_vm, footprint, &its_others)).await?
        else {
            return Ok(allotment);
        };
        victim.drain(AfterDrain::Suspend, &format!("{name} needs its memory"));
        select_all(others.iter().map(|other| Box::pin(other.ended()))).await;
        // What the evicted VM held of the GPU was an estimate, and can now be measured.
        if footprint.gpu_bytes > 0 {
            allotment = plan().await?;
        }
    }
}

/// Takes cached prompts out of memory until they fit beside the VMs. It blocks.
pub fn fit_prompts(fleet: &Fleet) {
    if let Some(bytes) = Room::beside(fleet, &holders(fleet)).for_prompts() {
        fleet.prompts.spill_to(bytes);
    }
}

/// The allotment that `vm` is to have. It fails while the host is under pressure.
fn allotment(fleet: &Fleet, vm: &Vm) -> Result<Allotment, Error> {
    let (target, name) = (&vm.target, vm.target.name());
    // A VM that has crashed only takes back what it had.
    let is_exempt = target.settings.force || vm.reason == StartReason::Restart;
    if let Some(sign) = fleet.pressure().filter(|_| !is_exempt) {
        let cause = format!("{name} is not started, as {sign}; free some memory, or use --force");
        return Err(Error::NoRoom(cause));
    }
    capacity::for_start(fleet, vm)
}

/// Gives `vm` its memory, or else returns the one of `others` that has to be evicted first.
fn try_reserve(
    fleet: &Fleet,
    vm: &Vm,
    footprint: Footprint,
    others: &[Arc<Vm>],
) -> Result<Option<Arc<Vm>>, Error> {
    let (target, room) = (&vm.target, Room::beside(fleet, others));
    if let Some(cause) = room.shortfall(target, footprint, others) {
        let (mut evictable, kept) = evictable(fleet, others);
        if room.host_shortfall(target, footprint, others).is_none() {
            evictable.retain(|other| other.gpu_bytes() > 0);
        }
        let least_wanted = evictable.into_iter().min_by_key(|other| {
            let demand = other.demand();
            (
                demand.draining.is_none(),
                demand.requests() > 0,
                demand.last_used,
            )
        });
        // Nothing is evicted for a VM that would not fit even then.
        let helps = vm.reason.may_evict() && room.fits(target, footprint, &kept);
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
