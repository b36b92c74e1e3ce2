//! Where a request's time goes.

use std::time::Instant;

use ledger::Times;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Waiting for the VM to start.
    Start,
    /// Waiting for a slot, and for a cached prompt to be put there.
    Queue,
    Prompt,
    Decode,
}

/// Adds up the time of each phase. A request with several pieces enters them again and again.
#[derive(Debug, Default)]
pub struct Clock {
    times: Times,
    current: Option<(Phase, Instant)>,
}

impl Clock {
    pub fn enter(&mut self, phase: Phase) {
        self.switch(Some(phase), Instant::now());
    }

    /// Ends the current phase at `at`, and begins `next`.
    pub fn switch(&mut self, next: Option<Phase>, mut at: Instant) {
        if let Some((phase, since)) = self.current {
            at = at.max(since);
            let time = match phase {
                Phase::Start => &mut self.times.start,
                Phase::Queue => &mut self.times.queue,
                Phase::Prompt => &mut self.times.prompt,
                Phase::Decode => &mut self.times.decode,
            };
            *time.get_or_insert_default() += at - since;
        }
        self.current = next.map(|phase| (phase, at));
    }

    pub fn stop(&mut self) -> Times {
        self.switch(None, Instant::now());
        self.times
    }
}
