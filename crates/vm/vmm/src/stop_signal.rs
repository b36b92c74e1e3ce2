//! Notices a child process that a signal such as SIGSTOP has stopped for good.

use std::process::Child;
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

/// How long a process may stay stopped. The mailbox gives a message up for lost a little later.
pub const MAX_STOPPED: Duration = Duration::from_secs(8);

/// The most that the time between two looks counts for. After a longer gap the watcher itself was stopped,
/// or the host asleep.
const MAX_GAP: Duration = Duration::from_secs(3);

/// While the process is stopped: the latest look, and the time for which it has been seen to be.
#[derive(Debug, Default)]
pub struct StopWatch(Option<(Instant, Duration)>);

impl StopWatch {
    /// Looks at `child`, and returns whether it has been stopped for [`MAX_STOPPED`] without a break.
    pub fn is_overdue(&mut self, child: &Child, now: Instant) -> bool {
        // Each change is reported once, and an exit is left for whoever reaps the child.
        let options = WaitIdOptions::STOPPED | WaitIdOptions::CONTINUED | WaitIdOptions::NOHANG;
        self.0 = match waitid(WaitId::Pid(Pid::from_child(child)), options) {
            Ok(Some(change)) => change.stopped().then_some((now, Duration::ZERO)),
            Ok(None) => (self.0).map(|(last, time)| (now, time + (now - last).min(MAX_GAP))),
            Err(_) => None,
        };
        self.0.is_some_and(|(_, time)| time >= MAX_STOPPED)
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::process::{Signal, kill_process};

    use super::*;

    #[test]
    fn only_an_unbroken_stop_that_is_watched_counts() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let pid = Pid::from_child(&child);
        let send = |signal, change| {
            kill_process(pid, signal).unwrap();
            waitid(WaitId::Pid(pid), change | WaitIdOptions::NOWAIT).unwrap();
        };
        let (mut watch, mut now) = (StopWatch::default(), Instant::now());
        // The first of so many looks, so many seconds apart, at which it is overdue.
        let mut look = |count, seconds| {
            (0..count).position(|_| {
                now += Duration::from_secs(seconds);
                watch.is_overdue(&child, now)
            })
        };
        let running = look(100, 1);
        // A limiter of CPU time stops it again and again.
        let throttled = (0..20).find_map(|_| {
            send(Signal::STOP, WaitIdOptions::STOPPED);
            let overdue = look(2, 1);
            send(Signal::CONT, WaitIdOptions::CONTINUED);
            overdue
        });
        send(Signal::STOP, WaitIdOptions::STOPPED);
        let (slept, stopped) = (look(2, 3600), look(100, 1));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(
            [running, throttled, slept, stopped],
            [None, None, None, Some(4)]
        );
    }
}
