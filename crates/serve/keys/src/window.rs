//! Usage over the latest period. The window slides, so that a client cannot take twice its limit
//! across a boundary of the clock.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The number of time buckets in a period, which bounds a window's memory.
pub const BUCKETS: u32 = 1000;

#[derive(Debug)]
pub struct SlidingWindow {
    period: Duration,
    /// The amounts, by their expiry times.
    amounts: BTreeMap<SystemTime, u64>,
    total: u64,
}

impl SlidingWindow {
    pub fn new(period: Duration) -> Self {
        Self {
            period,
            amounts: BTreeMap::new(),
            total: 0,
        }
    }

    /// Adds usage, in any order. It expires at the end of the bucket in which its period ends.
    pub fn add(&mut self, at: SystemTime, amount: u64) {
        self.expire(at);
        let bucket = self.period / BUCKETS;
        let since_epoch = at.duration_since(UNIX_EPOCH).unwrap_or_default();
        let into_bucket = since_epoch.as_nanos() % bucket.as_nanos();
        let rest = bucket - Duration::from_nanos(into_bucket.try_into().unwrap_or(0));
        self.insert(at + self.period + rest, amount);
    }

    /// Adds the usage of another window that has the same period.
    pub fn merge(&mut self, other: Self) {
        for (expiry, amount) in other.amounts {
            self.insert(expiry, amount);
        }
    }

    /// The time until usage falls below `limit`. `None` if it is below the limit now.
    pub fn wait(&mut self, limit: u64, now: SystemTime) -> Option<Duration> {
        self.expire(now);
        if self.total < limit {
            return None;
        }
        let mut left = self.total;
        let (expiry, _) = self.amounts.iter().find(|&(_, amount)| {
            left -= amount;
            left < limit
        })?;
        expiry.duration_since(now).ok()
    }

    fn insert(&mut self, expiry: SystemTime, amount: u64) {
        let amount = amount.min(u64::MAX - self.total);
        self.total += amount;
        *self.amounts.entry(expiry).or_default() += amount;
    }

    fn expire(&mut self, now: SystemTime) {
        while let Some(oldest) = self.amounts.first_entry()
            && *oldest.key() <= now
        {
            self.total -= oldest.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn at(seconds: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(seconds)
    }

    #[test]
    fn capacity_returns_as_the_oldest_usage_expires() {
        let mut window = SlidingWindow::new(MINUTE);
        for (second, amount) in [(0, 10), (20, 60), (40, 50)] {
            assert_eq!(window.wait(100, at(second)), None);
            window.add(at(second), amount);
        }
        // The first 10 are not enough, so the 60 must go too.
        assert_eq!(window.wait(100, at(50)).unwrap().as_secs(), 30);
        assert!(window.wait(100, at(79)).is_some());
        assert_eq!(window.wait(100, at(81)), None);
    }

    #[test]
    fn older_usage_that_comes_later_still_expires_first() {
        let [mut window, mut earlier] = [MINUTE; 2].map(SlidingWindow::new);
        window.add(at(40), 1);
        window.add(at(20), 1);
        earlier.add(at(0), 1);
        window.merge(earlier);
        let waits = [3, 2, 1].map(|limit| window.wait(limit, at(50)).unwrap().as_secs());
        assert_eq!(waits, [10, 30, 50]);
    }

    #[test]
    fn a_busy_client_takes_no_more_memory() {
        let mut window = SlidingWindow::new(Duration::from_secs(3600));
        (0..86_400).for_each(|second| window.add(at(second), 1));
        assert!((3600..=3604).contains(&window.total));
        assert!(window.amounts.len() <= BUCKETS as usize + 1);
    }
}
