//! Whether a guess is worth running, by how such guesses have fared.

use std::time::Duration;

/// What an undo costs, in seconds.
const UNDO: f64 = 0.0004;

/// All three are running means.
#[derive(Debug, Default)]
pub struct Odds {
    /// The share of guesses that were wrong.
    wrong: f64,
    guest_seconds: f64,
    device_seconds: f64,
}

impl Odds {
    pub fn learn(&mut self, right: bool) {
        // Slowly, as the last guess of every answer is wrong.
        self.wrong += (f64::from(!right) - self.wrong) / 32.0;
    }

    pub fn guest_took(&mut self, time: Duration) {
        // Any longer, and the guest was idle.
        if time < Duration::from_millis(100) {
            self.guest_seconds += (time.as_secs_f64() - self.guest_seconds) / 8.0;
        }
    }

    pub fn device_took(&mut self, time: Duration) {
        self.device_seconds += (time.as_secs_f64() - self.device_seconds) / 8.0;
    }

    /// A right guess hides the shorter of the two times. A wrong one makes the guest wait for what
    /// is left of it, and for the undo.
    pub fn favour(&self) -> bool {
        let hidden = self.guest_seconds.min(self.device_seconds);
        let lost = self.device_seconds - hidden + UNDO;
        (1.0 - self.wrong) * hidden > self.wrong * lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn favours(guest_ms: u64, device_ms: u64, wrong_one_in: u32) -> bool {
        let mut odds = Odds::default();
        for step in 0..200 {
            odds.guest_took(Duration::from_millis(guest_ms));
            odds.device_took(Duration::from_millis(device_ms));
            odds.learn(step % wrong_one_in != 0);
        }
        odds.favour()
    }

    #[test]
    fn the_longer_a_graph_runs_the_surer_a_guess_must_be() {
        assert!(favours(3, 4, 2) && !favours(3, 4, 1));
        assert!(!favours(3, 25, 4) && favours(3, 25, 100));
    }
}
