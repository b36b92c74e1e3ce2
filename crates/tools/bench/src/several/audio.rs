//! A stand-in for an audio engine's thread, and the deadlines that it misses beside busy VMs.
//!
//! Like the thread of a program that has asked for nothing, it is not pinned and has no priority.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use control::Meter;
use serde::Serialize;

use crate::breakdown::MeterInterval;
use crate::side::{Request, Server};
use crate::stats::median;
use crate::{Error, Workload, rounds};

const PERIOD: Duration = Duration::from_millis(5);
const READ_BYTES: usize = 1 << 20;
/// The buffer's size. Each period reads the next part of the buffer, and so reads memory and not a
/// core's cache.
const BUFFER_BYTES: usize = 64 << 20;
const MIN_SECONDS: f64 = 0.5;
const MAX_SECONDS: f64 = 3.0;
const PROMPT: &str = "Once upon a time";

#[derive(Debug, Serialize)]
pub struct Audio {
    pub period_ms: f64,
    /// The bytes read in each period.
    pub read_bytes: usize,
    /// The misses with the host idle.
    pub idle: Option<Misses>,
    /// The misses with the VMs busy.
    pub busy: Option<Misses>,
    /// The misses with the VMs busy and one core reserved.
    pub reserved: Option<Misses>,
}

/// The missed deadlines of all samples under one load.
#[derive(Debug, Serialize)]
pub struct Misses {
    pub periods: u32,
    pub missed: u32,
    pub missed_share: f64,
    pub worst_ms: f64,
    pub steps_per_s: Option<f64>,
    pub stretches: Vec<AudioSample>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct AudioSample {
    pub periods: u32,
    pub missed: u32,
    /// The longest time from a period's start to the end of its work.
    pub worst_ms: f64,
    /// The decode steps of all the VMs meanwhile. It shows that they were busy, and what a
    /// reservation costs them.
    pub steps_per_s: Option<f64>,
}

impl Audio {
    /// Measures the missed deadlines. `reserved` are like `busy`, but keep off one core. A sample lasts
    /// about `seconds`.
    pub fn measure(
        busy: &[Server],
        reserved: Option<&[Server]>,
        workload: Workload,
        seconds: f64,
    ) -> Result<Self, Error> {
        let length = Duration::from_secs_f64(seconds.clamp(MIN_SECONDS, MAX_SECONDS));
        // Pages that were never written are all one page.
        let buffer: Vec<u64> = (0..).take(BUFFER_BYTES / size_of::<u64>()).collect();
        let mut parts = buffer.chunks(READ_BYTES / size_of::<u64>()).cycle();
        let mut read = || {
            let part = black_box(parts.next().unwrap_or_default());
            black_box(part.iter().fold(0, |all: u64, word| all ^ word));
        };
        // The idle host is in the middle, next to both loads that are compared with it.
        let kinds = [Some(busy), Some(&busy[..0]), reserved];
        let sample = |servers: &[Server], _| {
            while_busy(servers, workload, || {
                let (before, start) = (meters(servers)?, Instant::now());
                let sample = run_periodically(length, &mut read);
                let (after, seconds) = (meters(servers)?, start.elapsed().as_secs_f64());
                let steps = after.iter().zip(&before);
                let steps = steps.map(|(after, before)| MeterInterval(*before, *after).steps());
                Ok(AudioSample {
                    steps_per_s: (!after.is_empty()).then(|| steps.sum::<f64>() / seconds),
                    ..sample
                })
            })
        };
        let taken = rounds::alternate("Audio", kinds, workload.rounds, sample)?;
        let [busy, idle, reserved] = taken.map(Misses::new);
        Ok(Self {
            period_ms: PERIOD.as_secs_f64() * 1000.0,
            read_bytes: READ_BYTES,
            idle,
            busy,
            reserved,
        })
    }
}

impl Misses {
    /// The totals of some samples. `None` if there are none.
    fn new(stretches: Vec<AudioSample>) -> Option<Self> {
        let worst_ms = stretches.iter().map(|it| it.worst_ms).reduce(f64::max)?;
        let periods: u32 = stretches.iter().map(|it| it.periods).sum();
        let missed: u32 = stretches.iter().map(|it| it.missed).sum();
        Some(Self {
            periods,
            missed,
            missed_share: f64::from(missed) / f64::from(periods),
            worst_ms,
            steps_per_s: median(stretches.iter().filter_map(|it| it.steps_per_s)),
            stretches,
        })
    }
}

/// Does `work` once in each period. The periods are fixed beforehand, as a sound card's are, so a
/// period that passes during a stall is missed too.
fn run_periodically(length: Duration, mut work: impl FnMut()) -> AudioSample {
    let (start, mut sample) = (Instant::now(), AudioSample::default());
    while PERIOD * sample.periods < length {
        sample.periods += 1;
        let begins = start + PERIOD * sample.periods;
        if begins.elapsed() < PERIOD {
            thread::sleep(begins.saturating_duration_since(Instant::now()));
            work();
        }
        let took = begins.elapsed();
        sample.missed += u32::from(took >= PERIOD);
        sample.worst_ms = sample.worst_ms.max(took.as_secs_f64() * 1000.0);
    }
    sample
}

/// The meters of the servers that have a device.
fn meters(servers: &[Server]) -> Result<Vec<Meter>, Error> {
    let mut meters = Vec::new();
    for server in servers {
        meters.extend(server.status()?.device);
    }
    Ok(meters)
}

/// Does `work` once all clients of all servers stream, and returns once the servers are quiet.
fn while_busy<T>(
    servers: &[Server],
    workload: Workload,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    let (waiting, all_stream) = mpsc::channel();
    let mut clients = Vec::new();
    for server in servers {
        clients.extend((0..workload.clients).map(|client| (server, client, waiting.clone())));
    }
    drop(waiting);
    let stop = &AtomicBool::new(false);
    let keep_all_busy = move || {
        platform::on_threads(clients, |(server, client, waiting)| {
            let request = Request::decode(PROMPT, workload, client);
            keep_busy(server, request, waiting, stop)
        })
    };
    thread::scope(|scope| {
        let busy = thread::Builder::new().spawn_scoped(scope, keep_all_busy)?;
        // Nothing is sent: this ends when each client has dropped its sender.
        _ = all_stream.recv();
        let done = work();
        stop.store(true, Ordering::Relaxed);
        for ended in platform::join(busy)? {
            ended?;
        }
        done
    })
}

/// Streams from `server` until `stop` is set. Drops `waiting` when the first stream has begun.
fn keep_busy(
    server: &Server,
    request: Request<'_>,
    waiting: Sender<()>,
    stop: &AtomicBool,
) -> Result<(), Error> {
    let mut waiting = Some(waiting);
    while !stop.load(Ordering::Relaxed) {
        server.stream_while(request, |_| {
            drop(waiting.take());
            !stop.load(Ordering::Relaxed)
        })?;
    }
    // A server goes on for a while after a hang-up. It has stopped once the slot answers again.
    server.complete(Request {
        tokens: 1,
        ..request
    })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_misses_every_period_that_it_covers() {
        let sample = run_periodically(PERIOD * 10, || thread::sleep(PERIOD * 4));
        assert_eq!((sample.periods, sample.missed), (10, 10));
        assert!(sample.worst_ms >= 5.0);
    }
}
