//! The ranges of the VM settings, which hold for flags and for imported environments alike.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{Idle, Settings};

const MAX_BYTES: u64 = 64 << 40;

pub const CTX: RangeInclusive<u32> = 1..=1 << 24;
pub const PARALLEL: RangeInclusive<u16> = 1..=256;
pub const THREADS: RangeInclusive<u16> = 1..=512;
pub const SHARES: RangeInclusive<u16> = 1..=10_000;
pub const GUEST_MEMORY: RangeInclusive<u64> = 192 << 20..=MAX_BYTES;
pub const DEVICE_MEMORY: RangeInclusive<u64> = 1 << 20..=MAX_BYTES;
/// Or 0, for no cache.
pub const PROMPT_CACHE: RangeInclusive<u64> = 1_000_000..=MAX_BYTES;
pub const BANDWIDTH_LIMIT: RangeInclusive<u64> = 1_000_000..=u64::MAX;
pub const TIME: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::MAX;

/// The first setting that is out of its range.
pub fn broken(settings: &Settings) -> Option<&'static str> {
    fn allows<T: PartialOrd>(range: RangeInclusive<T>, value: Option<T>) -> bool {
        value.is_none_or(|value| range.contains(&value))
    }
    let (it, most) = (settings, settings.most_capacity);
    let idle = it.idle.and_then(|idle| match idle {
        Idle::After(time) => Some(time.0),
        Idle::Never => None,
    });
    let all = [
        ("ctx", allows(CTX, it.ctx)),
        ("parallel", allows(PARALLEL, it.parallel)),
        (
            "most_capacity",
            CTX.contains(&most.ctx) && PARALLEL.contains(&most.parallel),
        ),
        ("threads", allows(THREADS, it.threads)),
        ("shares", allows(SHARES, it.shares)),
        ("guest_memory", allows(GUEST_MEMORY, it.guest_memory)),
        ("device_memory", allows(DEVICE_MEMORY, it.device_memory)),
        (
            "prompt_cache",
            allows(PROMPT_CACHE, it.prompt_cache.filter(|&size| size > 0)),
        ),
        (
            "bandwidth_limit",
            allows(BANDWIDTH_LIMIT, it.bandwidth_limit),
        ),
        (
            "graph_timeout",
            allows(TIME, it.graph_timeout.map(|time| time.0)),
        ),
        ("idle", allows(TIME, idle)),
    ];
    all.into_iter().find(|(_, ok)| !ok).map(|(name, _)| name)
}
