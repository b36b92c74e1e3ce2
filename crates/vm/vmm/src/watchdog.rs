//! Notices a running VM that has died, hung or lost its weights from memory.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use control::Meter;
use plan::units::show;
use platform::Resident;

use crate::integrity::Watchlist;
use crate::process::ProcessGroup;
use crate::server::{ANSWER_TIMEOUT, Server};
use crate::{Error, ExecutorStatus};

const TICK: Duration = Duration::from_millis(500);
/// The longest that llama-server's main loop may neither use the device nor answer. All its slots wait meanwhile.
const MAX_FREEZE: Duration = Duration::from_secs(30);

/// Code and headers that were read once at the start are mapped from files too, and a host may take
/// those back at no cost.
const HARMLESS_LOSS: u64 = 32 << 20;

pub struct Watchdog<'a> {
    pub group: &'a ProcessGroup,
    pub server: &'a Server,
    /// The longest that a graph may run. A kernel cannot be interrupted, so this is kept by killing.
    pub limit: Duration,
    pub meter: &'a dyn Fn() -> Option<Meter>,
    pub executor: &'a dyn Fn() -> Option<ExecutorStatus>,
    pub has_requests: &'a dyn Fn() -> bool,
    pub watchlist: &'a Watchlist,
    /// Whether the host is under memory pressure.
    pub is_under_pressure: &'a dyn Fn() -> bool,
    /// Where the bytes of weights that have been paged out are published.
    pub paged_out: &'a AtomicU64,
}

impl Watchdog<'_> {
    /// Blocks until the VM cannot go on, and says why.
    pub fn run(&self) -> Result<Infallible, Error> {
        let (mut request, mut stuck_for) = (0, Duration::ZERO);
        let (mut most_mapped, mut warning) = (0, None);
        loop {
            self.check_paging(&mut most_mapped, &mut warning);
            self.group.wait(TICK)?;
            self.watchlist.check()?;
            // Time spent waiting for the hardware is not held against a graph.
            let executor_waits = (self.executor)().is_some_and(|it| it.is_waiting);
            let waits = |meter: &Meter| meter.is_waiting() || (meter.is_busy() && executor_waits);
            let Some(meter) = (self.meter)().filter(|meter| !waits(meter)) else {
                continue;
            };
            let is_stuck = meter.requests == request && (meter.is_busy() || (self.has_requests)());
            stuck_for = if is_stuck {
                stuck_for + TICK
            } else {
                Duration::ZERO
            };
            request = meter.requests;
            if meter.is_busy() && stuck_for >= self.limit {
                return Err(Error::Overrun(self.limit));
            }
            let deadline = self.limit.min(MAX_FREEZE);
            if meter.is_busy() || stuck_for < deadline / 2 {
                continue;
            }
            // A client that reads slowly also keeps the device idle, but the server then still answers.
            let asked = Instant::now();
            stuck_for = match self.server.slots_are_busy() {
                Some(_) => Duration::ZERO,
                None => stuck_for + asked.elapsed().min(ANSWER_TIMEOUT),
            };
            if stuck_for >= deadline {
                let what = "llama-server has frozen: it made no progress";
                return Err(Error::Deadline { what, deadline });
            }
        }
    }

    /// Warns when a host that is short of memory takes back weights that the VM has read. They are mapped
    /// from a file, so nothing fails: each token just waits for the disk. A host with memory to spare may
    /// take idle pages too, but those are read once and then stay.
    fn check_paging(&self, most_mapped: &mut u64, warning: &mut Option<String>) {
        // Without an executor, the first process is the one that computes.
        let pid = (self.executor)()
            .map(|it| it.pid)
            .or_else(|| self.group.pids().first().copied());
        let Some(mapped) = pid.and_then(|pid| Resident::of(pid)?.files) else {
            return;
        };
        *most_mapped = mapped.max(*most_mapped);
        let tolerated = (*most_mapped / 20).max(HARMLESS_LOSS);
        let lost = Some(*most_mapped - mapped)
            .filter(|&lost| lost > tolerated && (self.is_under_pressure)());
        self.paged_out.store(lost.unwrap_or(0), Ordering::Relaxed);
        if let Some(old) = warning.take_if(|_| lost.is_none()) {
            self.group.log.retract(&old);
        }
        if let (Some(lost), None) = (lost, &warning) {
            self.group.log.warn(warning.insert(format!(
                "its weights are being paged out ({} so far), so it will be slow; free some of the host's memory",
                show(lost)
            )));
        }
    }
}
