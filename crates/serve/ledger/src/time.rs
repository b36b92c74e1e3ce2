//! Times as the ledger stores them, and as people type them. Days are UTC.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

pub const NANOS_PER_DAY: i64 = 86_400_000_000_000;

pub fn nanos(time: SystemTime) -> i64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_nanos().try_into().unwrap_or(i64::MAX)
}

pub fn from_nanos(nanos: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(nanos.try_into().unwrap_or(0))
}

pub fn micros(time: Duration) -> i64 {
    time.as_micros().try_into().unwrap_or(i64::MAX)
}

/// A time as 2026-03-01T14:00:00.000Z.
pub fn utc_text(time: SystemTime) -> String {
    let time = Timestamp::UNIX_EPOCH + SignedDuration::from_nanos(nanos(time));
    format!("{time:.3}")
}

/// A day in UTC, shown as 2026-03-01.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Day(i64);

impl Day {
    pub fn today() -> Self {
        Self::at(nanos(SystemTime::now()))
    }

    pub(crate) fn at(nanos: i64) -> Self {
        Self(nanos / NANOS_PER_DAY)
    }

    pub fn start(self) -> SystemTime {
        from_nanos(self.0 * NANOS_PER_DAY)
    }

    pub(crate) fn end(self) -> SystemTime {
        from_nanos((self.0 + 1).saturating_mul(NANOS_PER_DAY))
    }
}

impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = Timestamp::UNIX_EPOCH + SignedDuration::from_hours(self.0 * 24);
        Offset::UTC.to_datetime(start).date().fmt(f)
    }
}

/// Reads a date, a month, a time, `today`, `yesterday`, or how long ago, such as `7d`.
pub fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let text = text.trim();
    let utc = |text: &str| {
        Offset::UTC
            .to_timestamp(text.parse::<DateTime>().ok()?)
            .ok()
    };
    let written = || {
        let time = text.parse().ok().or_else(|| utc(text));
        time.or_else(|| utc(&format!("{text}-01")))
    };
    match text.to_lowercase().as_str() {
        "today" => Some(Day::today().start()),
        "yesterday" => Some(Day(Day::today().0 - 1).start()),
        _ => written()
            .and_then(|time: Timestamp| time.try_into().ok())
            .or_else(|| ago(text)),
    }
    .ok_or(
        "it must be a date with the year first, such as 2026-03-01, a time such as \
         2026-03-01T14:00Z, `today`, `yesterday`, or how long ago, such as 12h or 7d",
    )
}

fn ago(text: &str) -> Option<SystemTime> {
    let (count, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let seconds = match unit {
        "min" => 60,
        "h" => 3600,
        "d" => 86_400,
        "w" => 7 * 86_400,
        _ => return None,
    };
    SystemTime::now().checked_sub(Duration::from_secs(seconds) * count.trim().parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_are_utc_unless_they_say_otherwise() {
        let march = UNIX_EPOCH + Duration::from_secs(1_772_323_200);
        for text in [
            "2026-03-01",
            " 2026-03 ",
            "2026-03-01 00:00",
            "2026-03-01T00:00:00Z",
            "2026-03-01T02:00+02:00",
        ] {
            assert_eq!(parse_time(text), Ok(march), "{text}");
        }
        assert_eq!(Day::at(nanos(march)).to_string(), "2026-03-01");
        assert_eq!(Day::at(nanos(march) - 1).to_string(), "2026-02-28");
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        for text in ["01/02/2026", "2026-02-30", "3m", "7", "-7d", ""] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_span_counts_back_from_now() {
        let hours = parse_time("7d").unwrap().elapsed().unwrap().as_secs() / 3600;
        assert_eq!(hours, 7 * 24);
    }
}
