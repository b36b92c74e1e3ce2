//! Decides whether speculation pays, from the miss rate and the recent timings.

use std::time::Duration;

/// The cost of a rollback.
const UNDO_SECONDS: f64 = 0.0004;

/// Running means of the miss rate, and of the guest's and the device's time for a token.
#[derive(Debug, Default)]
pub struct CostModel {
    miss_rate: f64,
    guest_seconds: f64,
    device_seconds: f64,
}

impl CostModel {
    pub fn record(&mut self, is_hit: bool) {
        // The mean moves slowly, as the last prediction of every answer misses.
        self.miss_rate += (f64::from(!is_hit) - self.miss_rate) / 32.0;
    }

    pub fn guest_took(&mut self, time: Duration) {
        // A longer time means that the guest was idle.
        if time < Duration::from_millis(100) {
            self.guest_seconds += (time.as_secs_f64() - self.guest_seconds) / 8.0;
        }
    }

    pub fn device_took(&mut self, time: Duration) {
        self.device_seconds += (time.as_secs_f64() - self.device_seconds) / 8.0;
    }

    /// Whether the expected gain exceeds the expected loss. A hit hides the shorter of the two
    /// times. A miss makes the guest wait for the rest of the graph, and for the rollback.
    pub fn is_profitable(&self) -> bool {
        let hidden = self.guest_seconds.min(self.device_seconds);
        let lost = self.device_seconds - hidden + UNDO_SECONDS;
        (1.0 - self.miss_rate) * hidden > self.miss_rate * lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_profitable(guest_ms: u64, device_ms: u64, miss_one_in: u32) -> bool {
        let mut costs = CostModel::default();
        for step in 0..200 {
            costs.guest_took(Duration::from_millis(guest_ms));
            costs.device_took(Duration::from_millis(device_ms));
            costs.record(step % miss_one_in != 0);
        }
        costs.is_profitable()
    }

    #[test]
    fn a_longer_graph_needs_a_lower_miss_rate() {
        assert!(is_profitable(3, 4, 2) && !is_profitable(3, 4, 1));
        assert!(!is_profitable(3, 25, 4) && is_profitable(3, 25, 100));
    }
}
