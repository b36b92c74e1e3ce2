//! One key's recent usage, checked against its limits.
//!
//! Usage has two sources that never overlap. A request since the keyring was opened is counted in
//! memory, for every period, whether or not the key has a limit yet. An earlier request is read from
//! the ledger, when a limit first needs its period. So a change of limits loses nothing that is in
//! progress or not yet written, and counts nothing twice.
//!
//! If hosts share the ledger, it supplies the requests of every other process, earlier or not.

use std::path::Path;
use std::time::{Duration, SystemTime};

use ledger::{Location, Reader, Spent};

use crate::limit::{PERIOD_COUNT, Period};
use crate::window::SlidingWindow;
use crate::{Key, Name, Permissions, RateLimit, RateLimited};

/// Extra time to search back: tokens count from a request's end, but rows are keyed by its start.
const LONGEST_REQUEST: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub struct RateLimiter {
    rate: Option<RateLimit>,
    tokens: Option<RateLimit>,
    usage: [PeriodUsage; PERIOD_COUNT],
}

/// A key's requests and tokens over one period.
#[derive(Debug)]
pub struct PeriodUsage {
    period: Period,
    requests: SlidingWindow,
    tokens: SlidingWindow,
    /// Whether this includes the usage from before the keyring was opened.
    is_restored: bool,
}

impl Default for RateLimiter {
    fn default() -> Self {
        Self {
            rate: None,
            tokens: None,
            usage: Period::all().map(PeriodUsage::new),
        }
    }
}

impl RateLimiter {
    pub fn set_limits(&mut self, grant: &Permissions) {
        (self.rate, self.tokens) = (grant.rate, grant.tokens);
    }

    /// A limit's period whose earlier usage has not been read from the ledger yet.
    pub fn unrestored(&self) -> Option<Period> {
        let limits = self.rate.into_iter().chain(self.tokens);
        let mut periods = limits.map(|limit| limit.period);
        periods.find(|period| !self.usage[period.index()].is_restored)
    }

    /// The longest period whose earlier usage has been read, and which must therefore be kept up to date.
    pub fn longest_restored(&self) -> Option<Period> {
        let longest = self.usage.iter().rfind(|usage| usage.is_restored);
        longest.map(|usage| usage.period)
    }

    /// Adds another process's usage. A period that is not restored will get it with the rest.
    pub fn add(&mut self, spent: &Spent) {
        let restored = self.usage.iter_mut().filter(|usage| usage.is_restored);
        restored.for_each(|usage| usage.add(spent));
    }

    /// Adds a period's usage from before the keyring was opened.
    pub fn restore(&mut self, earlier: PeriodUsage) {
        let usage = &mut self.usage[earlier.period.index()];
        usage.requests.merge(earlier.requests);
        usage.tokens.merge(earlier.tokens);
        usage.is_restored = true;
    }

    /// Counts a request, unless a limit has been reached.
    pub fn admit(&mut self, name: &Name, now: SystemTime) -> Result<(), RateLimited> {
        let reached = |flag, limit: RateLimit, window: &mut SlidingWindow| {
            Some(RateLimited {
                retry_after: Duration::from_secs(window.wait(limit.amount, now)?.as_secs() + 1),
                name: name.clone(),
                flag,
                limit,
            })
        };
        let rate = self.rate.and_then(|limit| {
            let usage = &mut self.usage[limit.period.index()];
            reached("--rate", limit, &mut usage.requests)
        });
        let tokens = self.tokens.and_then(|limit| {
            let usage = &mut self.usage[limit.period.index()];
            reached("--tokens", limit, &mut usage.tokens)
        });
        let longest = rate.into_iter().chain(tokens);
        if let Some(limited) = longest.max_by_key(|limited| limited.retry_after) {
            return Err(limited);
        }
        for usage in &mut self.usage {
            usage.requests.add(now, 1);
        }
        Ok(())
    }

    pub fn spend(&mut self, ended: SystemTime, tokens: u64) {
        for usage in &mut self.usage {
            usage.tokens.add(ended, tokens);
        }
    }
}

/// The earliest that a request can have begun, and still count in this period of a key that was `created` then.
pub fn earliest_start(created: SystemTime, period: Period) -> SystemTime {
    created.max(SystemTime::now() - period.length() - LONGEST_REQUEST)
}

impl PeriodUsage {
    pub fn new(period: Period) -> Self {
        Self {
            period,
            requests: SlidingWindow::new(period.length()),
            tokens: SlidingWindow::new(period.length()),
            is_restored: false,
        }
    }

    pub fn add(&mut self, spent: &Spent) {
        // A time from a clock that is ahead of ours would make the windows drop usage early.
        let at = spent.at.min(SystemTime::now());
        self.requests.add(at, spent.requests);
        self.tokens.add(at, spent.tokens);
    }

    /// The usage of the key's requests that began before `until`. Blocks while it reads the ledger.
    pub fn read(
        home: &Path,
        key: &Key,
        period: Period,
        until: SystemTime,
    ) -> Result<Self, ledger::Error> {
        let started = earliest_start(key.created(), period)..until;
        let mut usage = Self::new(period);
        Reader::new(&Location::sqlite(home)).each_request(
            key.name.as_str(),
            started,
            |request| {
                usage.requests.add(request.started, 1);
                usage.tokens.add(request.ended, request.tokens);
            },
        )?;
        Ok(usage)
    }
}
