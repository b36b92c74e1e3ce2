//! Rate limits: at most an amount in any period of a given length.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) const PERIOD_COUNT: usize = 6;

/// Each period's seconds and its spellings, the one that we print first.
const PERIODS: [(u64, &[&str]); PERIOD_COUNT] = [
    (1, &["s", "sec", "second"]),
    (60, &["min", "m", "minute"]),
    (3600, &["hour", "h", "hr"]),
    (86_400, &["day", "d"]),
    (7 * 86_400, &["week", "w"]),
    (30 * 86_400, &["month", "mo"]),
];

/// One of the periods that a limit may have, as an index into [`PERIODS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Period(usize);

impl Period {
    pub fn all() -> [Self; PERIOD_COUNT] {
        std::array::from_fn(Self)
    }

    /// The period's place in [`all`](Self::all).
    pub fn index(self) -> usize {
        self.0
    }

    pub fn length(self) -> Duration {
        Duration::from_secs(PERIODS[self.0].0)
    }
}

/// A rate limit, written as `60/min` or `1M/day`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RateLimit {
    pub(crate) amount: u64,
    pub(crate) period: Period,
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
                    .position(|(_, spellings)| spellings.contains(&period.as_str()))
                    .map(Period)?,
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
        let (_, spellings) = PERIODS[self.period.0];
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

#[cfg(test)]
mod tests {
    use super::*;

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
}
