//! The thread that adds other hosts' usage to the limiters, when hosts share the ledger.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use ledger::{Feed, Followed};
use parking_lot::Mutex;

use crate::Name;
use crate::limit::Period;
use crate::limiter::{PeriodUsage, RateLimiter, earliest_start};
use crate::window::BUCKETS;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The longest that a gateway's start waits for the usage so far.
const MAX_START_DELAY: Duration = Duration::from_secs(10);

/// A key, and its limiter.
pub struct Limited {
    pub name: Name,
    pub created: SystemTime,
    pub limiter: Arc<Mutex<RateLimiter>>,
}

/// Follows the feed for as long as `keys` gives any list. If it `waits`, it returns after the first update.
pub fn follow(
    mut feed: Feed,
    keys: impl Fn() -> Option<Vec<Limited>> + Send + 'static,
    waits: bool,
) -> io::Result<()> {
    let (first, updated) = mpsc::channel::<()>();
    let run = move || {
        let (mut first, mut was_failing) = (Some(first), false);
        while let Some(keys) = keys() {
            let error = update(&mut feed, &keys).err();
            match (std::mem::replace(&mut was_failing, error.is_some()), error) {
                (false, Some(error)) => {
                    tracing::warn!("limits leave out other hosts' new requests, as {error}");
                }
                (true, None) => tracing::info!("Limits cover all hosts again"),
                _ => {}
            }
            drop(first.take());
            std::thread::sleep(POLL_INTERVAL);
        }
    };
    let thread = std::thread::Builder::new().name("limits".into());
    thread.spawn(run)?;
    if waits {
        updated.recv_timeout(MAX_START_DELAY).unwrap_or_default();
    }
    Ok(())
}

/// Adds the new usage to the periods that have their earlier usage, and then reads that for the others.
fn update(feed: &mut Feed, keys: &[Limited]) -> Result<(), ledger::Error> {
    let (limiters, clients) = select(keys, RateLimiter::longest_restored);
    let has_new_limit = || (keys.iter()).any(|key| key.limiter.lock().unrestored().is_some());
    if clients.is_empty() && !has_new_limit() {
        return Ok(());
    }
    for spent in feed.poll(&clients)? {
        if let Some(limiter) = limiters.get(spent.client) {
            limiter.lock().add(&spent);
        }
    }
    while let Some(period) = keys.iter().find_map(|key| key.limiter.lock().unrestored()) {
        let (limiters, clients) = select(keys, |it| it.unrestored().filter(|it| *it == period));
        let mut earlier = Vec::from_iter(limiters.iter().map(|_| PeriodUsage::new(period)));
        for spent in feed.history(&clients, period.length() / BUCKETS)? {
            if let Some(usage) = earlier.get_mut(spent.client) {
                usage.add(&spent);
            }
        }
        for (limiter, usage) in limiters.into_iter().zip(earlier) {
            limiter.lock().restore(usage);
        }
    }
    Ok(())
}

/// The limiters for which `period` gives one, and their clients over that period.
fn select(
    keys: &[Limited],
    period: impl Fn(&RateLimiter) -> Option<Period>,
) -> (Vec<&Mutex<RateLimiter>>, Vec<Followed<'_>>) {
    let selected = keys.iter().filter_map(|key| {
        let since = earliest_start(key.created, period(&key.limiter.lock())?);
        let client = key.name.as_str();
        Some((&*key.limiter, Followed { client, since }))
    });
    selected.unzip()
}
