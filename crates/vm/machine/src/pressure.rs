//! What the gateway does when the host is short of memory.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use plan::Pressure;
use plan::units::show;
use platform::Resident;

use crate::roster::Roster;
use crate::vm::{AfterDrain, State};
use crate::{Error, Vm};

const TICK: Duration = Duration::from_secs(1);

/// An agent between two of its calls is not idle.
const LEAST_IDLE: Duration = Duration::from_secs(5);

/// Code and headers that were read once at the start are mapped from files too, and a host may take
/// those back at no cost.
const HARMLESS_LOSS: u64 = 32 << 20;

/// Suspends idle VMs while there is pressure, one at a time, and the longest idle first.
pub fn relieve(roster: &Arc<Roster>) -> Result<(), Error> {
    let roster = Arc::downgrade(roster);
    let watch = move || {
        let mut was_pressed = false;
        while let Some(is_pressed) = look(&roster, was_pressed) {
            was_pressed = is_pressed;
            std::thread::sleep(TICK);
        }
    };
    std::thread::Builder::new()
        .name("pressure".into())
        .spawn(watch)?;
    Ok(())
}

fn look(roster: &Weak<Roster>, was_pressed: bool) -> Option<bool> {
    let roster = roster.upgrade()?;
    let pressure = roster.pressure();
    match (pressure, was_pressed) {
        (Some(sign), false) => {
            tracing::warn!("{sign}; idle VMs are suspended, and no other is started")
        }
        (None, true) => tracing::info!("The memory pressure has passed"),
        _ => {}
    }
    pressure.inspect(|&sign| suspend_one(&roster, sign));
    Some(pressure.is_some())
}

fn suspend_one(roster: &Roster, sign: Pressure) {
    let idle_since = |vm: Arc<Vm>| {
        let (leases, last) = {
            let demand = vm.demand();
            (demand.leases, demand.last)
        };
        let is_running = *vm.state.borrow() == State::Running;
        let is_idle = is_running && leases == 0 && last.elapsed() >= LEAST_IDLE;
        (is_idle && !vm.target.autostarts()).then_some((last, vm))
    };
    let idle = roster.all().into_iter().filter_map(idle_since);
    if let Some((_, vm)) = idle.min_by_key(|&(last, _)| last) {
        vm.retire(AfterDrain::Suspend, &sign.to_string());
        vm.hasten();
    }
}

/// Notices when the host takes back weights that a running VM has read. They are mapped from a
/// file, so nothing fails: each token just waits for the disk.
#[derive(Default)]
pub struct Paging {
    most: u64,
    warning: Option<String>,
}

impl Paging {
    pub fn look(&mut self, vm: &Vm) {
        // The first process is the one that computes.
        let first = vm.group.pids().first().copied();
        let Some(mapped) = first.and_then(|pid| Resident::of(pid)?.files) else {
            return;
        };
        self.most = self.most.max(mapped);
        let tolerated = (self.most / 20).max(HARMLESS_LOSS);
        let lost = Some(self.most - mapped).filter(|&lost| lost > tolerated);
        vm.paged_out.store(lost.unwrap_or(0), Ordering::Relaxed);
        match (lost, &self.warning) {
            (Some(lost), None) => {
                let warning = format!(
                    "its weights are being paged out ({} so far), so it will be slow; free some of the host's memory",
                    show(lost)
                );
                vm.warn(&warning);
                self.warning = Some(warning);
            }
            (None, Some(warning)) => {
                vm.warnings().retain(|other| other != warning);
                self.warning = None;
            }
            _ => {}
        }
    }
}
