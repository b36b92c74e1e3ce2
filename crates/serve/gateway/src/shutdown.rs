//! The end of a gateway: it takes no new requests, lets the others finish, and then interrupts them.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

/// The time that interrupted requests have to record their usage, and to send their errors.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(5);
/// The time in which a client may reuse a connection, after an answer that had begun before the shutdown.
const REUSE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Serving,
    /// It reports itself unhealthy, and still takes the requests that a load balancer sends meanwhile.
    Leaving,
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

    pub fn refuses_requests(&self) -> bool {
        matches!(*self.0.borrow(), Stage::Draining | Stage::Interrupting)
    }

    pub fn track(&self) -> InFlight {
        InFlight(self.0.subscribe())
    }

    pub fn is_idle(&self) -> bool {
        self.0.is_closed()
    }

    /// Waits for the work in flight, and interrupts what is left of it when `deadline` ends.
    pub async fn drain(&self, delay: Duration, deadline: impl Future) {
        let finish = async {
            if !delay.is_zero() {
                self.leave(delay).await;
            }
            self.0.send_replace(Stage::Draining);
            self.0.closed().await;
        };
        tokio::select! {
            () = finish => {}
            _ = deadline => {}
        }
        self.0.send_replace(Stage::Interrupting);
        drop(timeout(INTERRUPT_TIMEOUT, self.0.closed()).await);
    }

    /// Takes requests for `delay`, and then until there are none. A stream that outlasts the delay
    /// could not tell its client to close the connection, so that client's next request comes here too.
    async fn leave(&self, delay: Duration) {
        self.0.send_replace(Stage::Leaving);
        sleep(delay).await;
        loop {
            self.0.closed().await;
            sleep(REUSE_TIMEOUT).await;
            if self.is_idle() {
                return;
            }
        }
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
