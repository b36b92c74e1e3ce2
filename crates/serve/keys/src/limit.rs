//! Rate limits: at most an amount in any period of a given length. The window slides, so that a
//! client cannot take twice its limit across a boundary of the clock.

use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Each period's seconds and its spellings, the one that we print first.
const PERIODS: [(u64, &[&str]); 6] = [
    (1, &["s", "sec", "second"]),
    (60, &["min", "m", "minute"]),
    (3600, &["hour", "h", "hr"]),
    (86_400, &["day", "d"]),
    (7 * 86_400, &["week", "w"]),
    (30 * 86_400, &["month", "mo"]),
];

/// The number of time buckets in a window, which bounds its memory.
const BUCKETS: u32 = 1000;

/// A rate limit, written as `60/min` or `1M/day`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RateLimit {
    amount: u64,
    /// An index into [`PERIODS`].
    period: usize,
}

impl RateLimit {
    pub(crate) fn period(self) -> Duration {
        Duration::from_secs(PERIODS[self.period].0)
    }
}

impl FromStr for RateLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let (amount, period) = text.split_once('/')?;
            let period = period.trim().to_lowercase();
            Some(Self {
                amount: ledger::count(amount)?,
                period: PERIODS
                    .iter()
                    .position(|(_, spellings)| spellings.contains(&period.as_str()))?,
            })
        };
        read().ok_or(
            "it must be a count above 0 for each s, min, hour, day, week or month, \
             such as 60/min or 1M/day",
        )
    }
}

impl fmt::Display for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, suffix) = [(1_000_000, "M"), (1000, "k")]
            .into_iter()
            .find(|&(size, _)| self.amount.is_multiple_of(size))
            .unwrap_or((1, ""));
        let (_, spellings) = PERIODS[self.period];
        write!(f, "{}{suffix}/{}", self.amount / size, spellings[0])
    }
}

impl TryFrom<String> for RateLimit {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        text.parse()
    }
}

impl From<RateLimit> for String {
    fn from(limit: RateLimit) -> Self {
        limit.to_string()
    }
}

/// The usage within a limit's period.
#[derive(Debug, Default)]
pub(crate) struct SlidingWindow {
    /// Each amount with its expiry time, soonest first.
    amounts: VecDeque<(SystemTime, u64)>,
    total: u64,
}

impl SlidingWindow {
    pub fn add(&mut self, limit: RateLimit, at: SystemTime, amount: u64) {
        let amount = amount.min(u64::MAX - self.total);
        let expiry = at + limit.period();
        self.total += amount;
        match self.amounts.back_mut() {
            Some((last, sum)) if *last >= expiry => *sum += amount,
            _ => self
                .amounts
                .push_back((expiry + limit.period() / BUCKETS, amount)),
        }
    }

    /// The time until usage falls below the limit. `None` if it is below the limit now.
    pub fn wait(&mut self, limit: RateLimit, now: SystemTime) -> Option<Duration> {
        while let Some(&(expiry, amount)) = self.amounts.front()
            && expiry <= now
        {
            self.total -= amount;
            self.amounts.pop_front();
        }
        if self.total < limit.amount {
            return None;
        }
        let mut left = self.total;
        let (expiry, _) = self.amounts.iter().find(|(_, amount)| {
            left -= amount;
            left < limit.amount
        })?;
        expiry.duration_since(now).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    fn at(seconds: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(seconds)
    }

    #[test]
    fn limits_parse_as_people_type_them() {
        let shown = |text: &str| text.parse().map(|limit: RateLimit| limit.to_string());
        assert_eq!(
            ["60/min", "1m / Day", "1.5M/h", "1001/second"].map(|text| shown(text).unwrap()),
            ["60/min", "1M/day", "1500k/hour", "1001/s"]
        );
        for text in ["60", "0/min", "-1/min", "1.5/min", "60/year", "/min"] {
            assert!(shown(text).is_err(), "{text}");
        }
    }

    #[test]
    fn capacity_returns_as_the_oldest_usage_expires() {
        let (limit, mut window) = ("100/min".parse().unwrap(), SlidingWindow::default());
        for (second, amount) in [(0, 10), (20, 60), (40, 50)] {
            assert_eq!(window.wait(limit, at(second)), None);
            window.add(limit, at(second), amount);
        }
        // The first 10 are not enough, so the 60 must go too.
        assert_eq!(window.wait(limit, at(50)).unwrap().as_secs(), 30);
        assert!(window.wait(limit, at(79)).is_some());
        assert_eq!(window.wait(limit, at(81)), None);
    }

    #[test]
    fn a_busy_client_takes_no_more_memory() {
        let (limit, mut window) = ("1M/day".parse().unwrap(), SlidingWindow::default());
        (0..86_400).for_each(|second| window.add(limit, at(second), 1));
        assert_eq!(window.total, 86_400);
        assert!(window.amounts.len() <= BUCKETS as usize);
    }
}
