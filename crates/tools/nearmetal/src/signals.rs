//! The signals that ask a command to end.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::signal::unix::{Signal, SignalKind, signal};

static IS_INTERRUPT_CLAIMED: AtomicBool = AtomicBool::new(false);

/// Keeps SIGINT from ending the command, which has a use of its own for Ctrl-C from now on.
pub fn claim_interrupt() {
    IS_INTERRUPT_CLAIMED.store(true, Ordering::Relaxed);
}

pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    /// Waits for a signal, and returns its number.
    pub async fn next(&mut self) -> u8 {
        loop {
            tokio::select! {
                _ = self.interrupt.recv() => {
                    if !IS_INTERRUPT_CLAIMED.load(Ordering::Relaxed) {
                        return 2;
                    }
                }
                _ = self.terminate.recv() => return 15,
            }
        }
    }
}
