//! A rate limiter for memory reads.

use std::time::{Duration, Instant};

/// The burst window. Over any period, reads exceed a limit by at most this window's worth, plus one
/// node. Half of the window is credit for having waited, and half is the turn that is under way.
const WINDOW: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct RateLimiter {
    bytes_per_s: u64,
    /// The time at which past reads are paid for.
    ready: Instant,
}

impl RateLimiter {
    /// A new limiter. `None` for a rate of 0, which is no limit.
    pub fn new(bytes_per_s: u64, now: Instant) -> Option<Self> {
        (bytes_per_s > 0).then_some(Self {
            bytes_per_s,
            ready: now,
        })
    }

    pub fn ready(&self) -> Instant {
        self.ready
    }

    /// The bytes that one turn may read.
    pub fn allowance(&self) -> u64 {
        let bytes = u128::from(self.bytes_per_s) * (WINDOW / 2).as_millis() / 1000;
        u64::try_from(bytes).unwrap_or(0).max(1)
    }

    /// Charges a turn's reads. The device reports `bytes` itself, so the charge is capped at `longest`.
    pub fn charge(&mut self, bytes: u64, turn_began: Instant, longest: Duration) {
        let earliest = turn_began.checked_sub(WINDOW / 2).unwrap_or(turn_began);
        let seconds = (bytes as f64 / self.bytes_per_s as f64).min(longest.as_secs_f64());
        self.ready = self.ready.max(earliest) + Duration::from_secs_f64(seconds);
    }
}
