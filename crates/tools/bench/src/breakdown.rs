//! Where the time of a decode step goes.

use control::Meter;
use serde::Serialize;

use crate::stats::median;

/// Two readings of a device's meter, and so its work between them.
#[derive(Clone, Copy)]
pub struct MeterInterval(pub Meter, pub Meter);

impl MeterInterval {
    /// The bytes read, without the share of wrong speculation, which native does not run.
    pub fn bytes_read(self) -> f64 {
        self.count(|m| m.bytes_read) * self.steps() / self.count(|m| m.graphs_run).max(1.0)
    }

    /// The graphs that the guest asked for.
    pub fn steps(self) -> f64 {
        self.count(|m| {
            (m.graphs_run.saturating_add(m.guesses_kept)).saturating_sub(m.graphs_guessed)
        })
    }

    /// The share of speculative graphs that were accepted. `None` if there were none.
    pub fn acceptance(self) -> Option<f64> {
        let speculated = self.count(|m| m.graphs_guessed);
        (speculated > 0.0).then(|| self.count(|m| m.guesses_kept) / speculated)
    }

    fn count(self, counter: fn(&Meter) -> u64) -> f64 {
        counter(&self.1).saturating_sub(counter(&self.0)) as f64
    }
}

/// Milliseconds for each graph run, which yields one token for each client.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Breakdown {
    /// The time from a request's arrival at the device to its reply, less the waiting.
    pub device_ms: f64,
    /// The time for checking, which is a part of the device's time.
    pub checking_ms: f64,
    /// The wait for the device's turn, which counts as neither inside nor outside the device.
    pub waiting_ms: f64,
    /// The guest's own time between a reply and its next request, less what speculation hides.
    pub guest_ms: f64,
    /// The rest of that gap: both doorbells.
    pub transport_ms: f64,
    /// The sum of the guest's time and the transport's.
    pub outside_device_ms: f64,
    /// The time for checking, over the time inside and outside the device.
    pub checking_share: f64,
}

impl Breakdown {
    /// The breakdown of an interval. `None` if no graph ran.
    pub(crate) fn of(interval: MeterInterval) -> Option<Self> {
        let delta = |counter| interval.count(counter);
        let (graphs, requests) = (interval.steps(), delta(|m| m.requests));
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

    /// A meter on which each graph takes 7 ms, after a gap of 3.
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
            let step = Breakdown::of(MeterInterval(first, meter(6, 6))).unwrap();
            assert_eq!(
                [step.device_ms, step.guest_ms, step.outside_device_ms],
                [7.0, 2.0, 3.0]
            );
            assert_eq!(step.checking_share, 0.1);
        }
        assert!(Breakdown::of(MeterInterval(meter(6, 6), meter(6, 6))).is_none());
    }
}
