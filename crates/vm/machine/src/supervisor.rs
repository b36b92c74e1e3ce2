//! The life of one VM, on a thread of its own.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wire::boot::SERVER_SOCKET;

use crate::admission::Admission;
use crate::drivers::{Launch, Started};
use crate::pressure::Paging;
use crate::roster::{Roster, StartReason};
use crate::vm::{AfterDrain, BootInfo, Failure, Place, State};
use crate::{Error, Kernels, RunDir, SocketPath, Vm, room, server, snapshot};

/// Loading reads all the weights once, perhaps from a slow disk.
pub const START_DEADLINE: Duration = Duration::from_secs(15 * 60);

/// Each question costs an emulated guest time that it would rather spend on loading.
const START_POLL: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_millis(500);

/// The pause after a failure doubles from the first to the last. A VM that has served for longer
/// than the last starts the count afresh.
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const LAST_BACK_OFF: Duration = Duration::from_secs(60);

pub fn main(roster: &Arc<Roster>, vm: &Arc<Vm>) {
    let (error, served) = match start(roster, vm) {
        // What the driver holds is let go of only when the processes have gone.
        Ok(_started) => {
            // A model's header and a snapshot's buffers are megabytes, freed on a new thread each time.
            platform::return_free_memory();
            let since = Instant::now();
            let Err(error) = watch(vm);
            if matches!(error, Error::Stopped) && vm.unwanted() == Some(AfterDrain::Suspend) {
                snapshot::suspend(vm, roster);
            }
            vm.group.clear();
            (error, Some(since.elapsed()))
        }
        Err(error) => (error, None),
    };
    let earlier = vm.origin.failure.as_ref();
    let earlier = earlier.filter(|_| served.is_none_or(|time| time < LAST_BACK_OFF));
    let streak = earlier.map_or(1, |failure| failure.streak.saturating_add(1));
    vm.end(match error {
        Error::Stopped => State::Stopped,
        Error::NoRoom(cause) => State::NoRoom(cause),
        error => State::Failed(Failure {
            cause: error.to_string(),
            streak,
            retry_at: Instant::now() + back_off(streak),
        }),
    });
    roster.forget_removed();
    // One that never came up is tried again only when a request asks for it.
    if let Some(failure) = vm.failure()
        && (served.is_some() || vm.origin.reason == StartReason::Restart)
    {
        std::thread::sleep(failure.wait());
        if vm.unwanted().is_none() {
            roster.restart(vm);
        }
    }
}

fn back_off(streak: u32) -> Duration {
    let factor = 2u32.saturating_pow(streak - 1);
    FIRST_BACK_OFF.saturating_mul(factor).min(LAST_BACK_OFF)
}

/// Returns when the VM serves.
fn start(roster: &Roster, vm: &Arc<Vm>) -> Result<Started, Error> {
    let (home, model, settings) = (&roster.home, &vm.target.model, &vm.target.settings);
    if let Some(failure) = &vm.origin.failure {
        let name = vm.target.name();
        let news = format!("Starting {name} again, after: {}", failure.cause);
        vm.note(&news);
        tracing::info!("{news}");
        vm.group.watch(failure.wait())?;
    }
    room::make(roster, vm)?;
    // The one before it may be leaving it something to start from.
    let name = vm.target.name();
    while roster.is_suspending(name) && vm.unwanted().is_none() {
        vm.group.watch(START_POLL)?;
    }
    for drift in vm
        .target
        .record
        .iter()
        .flat_map(|record| record.drift(home))
        .flatten()
    {
        vm.warn(format_args!(
            "{drift}; `nearmetal vm set {name}` with --model or --engine pins it anew"
        ));
    }
    vm.group.cpus.get_or_init(|| roster.cores.cpus.clone());

    let dir = RunDir::new(&home.dir)?;
    let socket = SocketPath::new(dir.path(), SERVER_SOCKET)?;
    let place = vm.place.get_or_init(|| Place { socket, dir });
    let engine = home.engine(settings.engine.as_deref())?;
    let header = model.header()?;
    let launch = Launch {
        roster,
        vm,
        threads: match settings.threads {
            Some(threads) if roster.limits.reserve_cores == 0 => threads,
            _ => settings.threads().min(roster.cores.count),
        },
        home,
        engine: &engine,
        model,
        header: &header,
        settings,
        dir: place.dir.path(),
        group: &vm.group,
    };
    vm.admission
        .get_or_init(|| Admission::new(launch.ctx(), settings.parallel()));
    let mut started = settings.driver.driver().start(&launch)?;
    vm.facts.get_or_init(|| BootInfo {
        accel: started.accel,
        guest_memory: started.guest_memory,
        meter: started.meter.take(),
        kernels: started.kernels.unwrap_or(Kernels::Engine),
        is_resumed: started.is_resumed,
    });
    *vm.guest() = started.guest.take();
    drop(header);

    let start = Instant::now();
    while !server::is_up(place.socket.as_ref()) {
        vm.group.watch(START_POLL)?;
        if start.elapsed() > START_DEADLINE {
            return Err(Error::Deadline {
                what: "llama-server did not come up",
                deadline: START_DEADLINE,
            });
        }
    }
    // The server warms up before it answers, so by now a device in use has run a graph.
    if !started.is_resumed && vm.meter().is_some_and(|meter| meter.graphs_run == 0) {
        return Err(Error::DeviceUnused);
    }
    if let Some((shelf, path)) = roster.shelf().zip(started.ready.as_ref()) {
        snapshot::keep_ready(vm, &shelf, path);
        vm.group.check()?;
    }
    if let Some(path) = roster.suspended(name) {
        drop(files::remove(&path));
    }
    // A slow start is not idleness. But restarts alone must not keep a VM alive.
    if vm.origin.reason != StartReason::Restart {
        vm.demand().last = Instant::now();
    }
    vm.state.send_modify(|state| {
        if *state == State::Starting {
            *state = State::Running;
        }
    });
    Ok(started)
}

/// Returns when the VM can or need go on no longer, and says why.
fn watch(vm: &Vm) -> Result<Infallible, Error> {
    // A kernel cannot be interrupted, so the time limit is kept from outside, by killing.
    let limit = vm.target.settings.graph_timeout();
    let (mut request, mut stuck_for) = (0, Duration::ZERO);
    let mut paging = Paging::default();
    loop {
        paging.look(vm);
        vm.group.watch(TICK)?;
        if vm.unwanted().is_some() {
            return Err(Error::Stopped);
        }
        // Time that others have the hardware is not held against a graph.
        let Some(meter) = vm.meter().filter(|meter| !meter.is_waiting()) else {
            continue;
        };
        let is_awaited = meter.is_busy() || vm.demand().shares.len() > 0;
        stuck_for = if is_awaited && meter.requests == request {
            stuck_for + TICK
        } else {
            Duration::ZERO
        };
        request = meter.requests;
        if stuck_for < limit {
            continue;
        }
        if meter.is_busy() {
            return Err(Error::Overrun(limit));
        }
        // A client that reads slowly also keeps the device idle, but the server then still answers.
        if !(vm.place.get()).is_some_and(|place| server::is_up(place.socket.as_ref())) {
            return Err(Error::Deadline {
                what: "llama-server has frozen: it made no progress",
                deadline: limit,
            });
        }
        stuck_for = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_a_minute() {
        let seconds = [1, 2, 3, 6, 7, u32::MAX].map(|streak| back_off(streak).as_secs());
        assert_eq!(seconds, [1, 2, 4, 32, 60, 60]);
    }
}
