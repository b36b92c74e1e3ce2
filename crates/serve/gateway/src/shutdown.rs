//! The end of a gateway: it takes no new requests, lets the others finish, and then interrupts them.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

/// The time that interrupted requests have to record their usage, and to send their errors.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Serving,
    Draining,
    Interrupting,
}

#[derive(Debug, Default)]
pub struct Shutdown(watch::Sender<Stage>);

/// Work that a shutdown waits for, until this is dropped.
#[derive(Debug)]
pub struct InFlight(watch::Receiver<Stage>);

impl Shutdown {
    pub fn has_begun(&self) -> bool {
        *self.0.borrow() != Stage::Serving
    }

    pub fn track(&self) -> InFlight {
        InFlight(self.0.subscribe())
    }

    pub fn is_idle(&self) -> bool {
        self.0.is_closed()
    }

    /// Waits for the work in flight, and interrupts what is left of it when `deadline` ends.
    pub async fn drain(&self, deadline: impl Future) {
        self.0.send_replace(Stage::Draining);
        tokio::select! {
            () = self.0.closed() => {}
            _ = deadline => {}
        }
        self.0.send_replace(Stage::Interrupting);
        drop(timeout(INTERRUPT_TIMEOUT, self.0.closed()).await);
    }
}

impl InFlight {
    /// Ends when the work must stop.
    pub async fn interrupted(&mut self) {
        drop(self.0.wait_for(|stage| *stage == Stage::Interrupting).await);
    }

    pub fn is_interrupted(&self) -> bool {
        *self.0.borrow() == Stage::Interrupting
    }
}
