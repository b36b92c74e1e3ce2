//! Finds memory for a VM that is about to start, by retiring others if need be.
//!
//! VMs get their memory in the order in which they asked, so a busy model cannot keep another out.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use plan::units::show;
use platform::Resident;

use crate::fit::Needs;
use crate::roster::{Roster, StartReason};
use crate::vm::AfterDrain;
use crate::{Error, Target, Vm, fit};

const POLL: Duration = Duration::from_millis(20);

/// Blocks until `vm` may start.
pub fn make(roster: &Roster, vm: &Arc<Vm>) -> Result<(), Error> {
    // One that has crashed only takes back what it had.
    let is_exempt = vm.target.settings.force || vm.origin.reason == StartReason::Restart;
    if let Some(sign) = roster.pressure().filter(|_| !is_exempt) {
        let name = vm.target.name();
        return Err(Error::NoRoom(format!(
            "{name} is not started, as {sign}; free some memory, or use --force"
        )));
    }
    let needs = Needs::of(&roster.home, &vm.target)?;
    let is_ahead = |other: &Arc<Vm>| other.memory.get().is_none() && !other.has_ended();
    while (roster.all().iter())
        .take_while(|other| !Arc::ptr_eq(other, vm))
        .any(is_ahead)
    {
        vm.group.watch(POLL)?;
    }
    loop {
        let mut others = roster.all();
        others.retain(|other| other.memory.get().is_some() && !other.has_ended());
        let Some(victim) = victim(roster, vm, needs, &others)? else {
            vm.memory.get_or_init(|| needs.footprint);
            return Ok(());
        };
        victim.retire(
            AfterDrain::Suspend,
            &format!("{} needs its memory", vm.target.name()),
        );
        while !others.iter().any(|other| other.has_ended()) {
            victim.hasten();
            vm.group.watch(POLL)?;
        }
    }
}

/// Which of `others` has to go; `None` if `vm` can start now.
fn victim<'a>(
    roster: &Roster,
    vm: &Vm,
    needs: Needs<'_>,
    others: &'a [Arc<Vm>],
) -> Result<Option<&'a Arc<Vm>>, Error> {
    let (target, limit) = (&vm.target, roster.limits.memory);
    let added = |others: &[Arc<Vm>]| needs.beside(others.iter().map(|other| &other.target));
    let held = Held::by(others);
    let on_host = fit::check(target, added(others), held.untaken);
    let shortfall = match (within(limit, target, added(others), held.planned), &on_host) {
        (Err(shortfall), _) => shortfall,
        (_, Err(shortfall)) => shortfall.to_string(),
        _ => return Ok(None),
    };
    // One that is being replaced stays until its successor has started.
    let on_trial = roster
        .all()
        .into_iter()
        .filter(|it| it.is_on_trial.load(Ordering::SeqCst));
    let switching: Vec<String> = on_trial.map(|it| it.target.name().into()).collect();
    let may_go = |other: &Arc<Vm>| {
        let is_switching = switching.iter().any(|name| name == other.target.name());
        other.demand().retired.is_some() || !(other.target.autostarts() || is_switching)
    };
    // No one is stopped for a VM that would not fit even then.
    let kept: Vec<_> = others
        .iter()
        .filter(|other| !may_go(other))
        .cloned()
        .collect();
    let (needs, still_held) = (added(&kept), Held::by(&kept).planned);
    let spare = held.planned.saturating_sub(still_held);
    let would_fit = within(limit, target, needs, still_held).is_ok()
        && on_host
            .err()
            .is_none_or(|home| home.used.saturating_sub(spare).saturating_add(needs) <= home.limit);
    let least_wanted = others
        .iter()
        .filter(|other| may_go(other))
        .min_by_key(|other| {
            let demand = other.demand();
            (demand.retired.is_none(), demand.leases > 0, demand.last)
        });
    match least_wanted.filter(|_| vm.origin.reason.evicts() && would_fit) {
        // `--force` lifts the refusal, but room is still made where it can be.
        None if !target.settings.force => Err(Error::NoRoom(shortfall)),
        victim => Ok(victim),
    }
}

/// What VMs need together. Weights that several have mapped count once.
#[derive(Default)]
struct Held {
    planned: u64,
    /// A device takes the pages of its KV cache only as it fills them.
    untaken: u64,
}

impl Held {
    fn by(vms: &[Arc<Vm>]) -> Self {
        let mut held = Self::default();
        for (index, vm) in vms.iter().enumerate() {
            let Some(footprint) = vm.memory.get() else {
                continue;
            };
            let is_further = vms[..index]
                .iter()
                .any(|it| it.target.shares_weights(&vm.target));
            let processes: Vec<_> = vm
                .group
                .pids()
                .into_iter()
                .filter_map(Resident::of)
                .collect();
            let (mut planned, mut taken) = (
                footprint.all,
                processes.iter().map(|it| it.all).sum::<u64>(),
            );
            if is_further {
                planned -= footprint.shared;
                taken -= processes
                    .first()
                    .and_then(|device| Some(device.files?.min(device.all)))
                    .unwrap_or(0);
            }
            held.planned = held.planned.saturating_add(planned);
            held.untaken = held.untaken.saturating_add(planned.saturating_sub(taken));
        }
        held
    }
}

fn within(limit: Option<u64>, target: &Target, needs: u64, held: u64) -> Result<(), String> {
    match limit {
        Some(limit) if needs.saturating_add(held) > limit => Err(format!(
            "{} needs {} of memory, other VMs hold {}, and memory_limit in config.toml is {}; \
             raise that, or use a smaller model or --ctx",
            target.name(),
            show(needs),
            show(held),
            show(limit)
        )),
        _ => Ok(()),
    }
}
