//! Where the time of a decode step goes.

use serde::{Deserialize, Serialize};

use crate::stats::median;

/// The device's counters, as `ps` shows them.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Meter {
    requests: u64,
    replies: u64,
    graphs_run: u64,
    busy_ns: u64,
    waiting_ns: u64,
    checking_ns: u64,
    guest_ns: u64,
    transport_ns: u64,
    bytes_read: u64,
    graphs_guessed: u64,
    guesses_kept: u64,
}

impl Meter {
    /// Without the share of wrong guesses, which native does not run.
    pub fn bytes_read_since(&self, earlier: &Self) -> f64 {
        let run = self.since(earlier, |m| m.graphs_run).max(1.0);
        self.since(earlier, |m| m.bytes_read) * self.steps_since(earlier) / run
    }

    /// The graphs that the guest asked for.
    pub fn steps_since(&self, earlier: &Self) -> f64 {
        self.since(earlier, |m| {
            (m.graphs_run.saturating_add(m.guesses_kept)).saturating_sub(m.graphs_guessed)
        })
    }

    /// `None` if nothing was guessed.
    pub fn guesses_kept_since(&self, earlier: &Self) -> Option<f64> {
        let guessed = self.since(earlier, |m| m.graphs_guessed);
        (guessed > 0.0).then(|| self.since(earlier, |m| m.guesses_kept) / guessed)
    }

    fn since(&self, earlier: &Self, counter: fn(&Self) -> u64) -> f64 {
        counter(self).saturating_sub(counter(earlier)) as f64
    }
}

/// Milliseconds for each graph run, which yields one token for each client.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Breakdown {
    pub device_ms: f64,
    /// A part of the device's time.
    pub checking_ms: f64,
    /// For the device's turn. That is neither inside nor outside it.
    pub waiting_ms: f64,
    pub guest_ms: f64,
    pub transport_ms: f64,
    /// Guest and transport.
    pub outside_device_ms: f64,
    /// Checking, over the time inside and outside the device.
    pub checking_share: f64,
}

impl Breakdown {
    /// `None` if no graph ran in between.
    pub(crate) fn between(first: &Meter, last: &Meter) -> Option<Self> {
        let delta = |counter| last.since(first, counter);
        let (graphs, requests) = (last.steps_since(first), delta(|m| m.requests));
        if graphs == 0.0 || requests == 0.0 {
            return None;
        }
        let per_graph = |counter| delta(counter) / graphs / 1e6;
        // A gap is counted with the request that ends it. When the first reading falls inside a
        // request, the readings are one gap short of their replies.
        let gaps = delta(|m| m.replies) / requests;
        Some(Self::new(
            per_graph(|m| m.busy_ns),
            per_graph(|m| m.checking_ns),
            per_graph(|m| m.waiting_ns),
            per_graph(|m| m.guest_ns) * gaps,
            per_graph(|m| m.transport_ns) * gaps,
        ))
    }

    pub(crate) fn median(samples: &[Self]) -> Option<Self> {
        let of = |part: fn(&Self) -> f64| median(samples.iter().map(part));
        Some(Self::new(
            of(|step| step.device_ms)?,
            of(|step| step.checking_ms)?,
            of(|step| step.waiting_ms)?,
            of(|step| step.guest_ms)?,
            of(|step| step.transport_ms)?,
        ))
    }

    fn new(
        device_ms: f64,
        checking_ms: f64,
        waiting_ms: f64,
        guest_ms: f64,
        transport_ms: f64,
    ) -> Self {
        let outside_device_ms = guest_ms + transport_ms;
        Self {
            device_ms,
            checking_ms,
            waiting_ms,
            guest_ms,
            transport_ms,
            outside_device_ms,
            checking_share: checking_ms / (device_ms + outside_device_ms),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each graph takes 7 ms, after a gap of 3.
    fn meter(requests: u64, replies: u64) -> Meter {
        Meter {
            requests,
            replies,
            graphs_run: replies,
            busy_ns: replies * 7_000_000,
            checking_ns: replies * 1_000_000,
            guest_ns: requests * 2_000_000,
            transport_ns: requests * 1_000_000,
            ..Meter::default()
        }
    }

    #[test]
    fn a_step_is_the_same_wherever_the_first_reading_falls() {
        for first in [meter(1, 1), meter(2, 1)] {
            let step = Breakdown::between(&first, &meter(6, 6)).unwrap();
            assert_eq!(
                [step.device_ms, step.guest_ms, step.outside_device_ms],
                [7.0, 2.0, 3.0]
            );
            assert_eq!(step.checking_share, 0.1);
        }
        assert!(Breakdown::between(&meter(6, 6), &meter(6, 6)).is_none());
    }
}
