//! What one client may hold of the gateway at once: requests, memory, and a thread for heavy work.
//! And whether it may send the grammars that can freeze a VM.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use keys::Caller;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::failure::Failure;

const MAX_REQUESTS: usize = 1024;
const MAX_BYTES: usize = 256 << 20;
/// The limit on all clients together. Each has [`GUARANTEED_BYTES`] even past it.
const MAX_TOTAL_BYTES: usize = 1 << 30;
const GUARANTEED_BYTES: usize = 8 << 20;
const GRAMMAR_BAN: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Quotas {
    by_client: Mutex<HashMap<String, Arc<Quota>>>,
    total_bytes: Arc<AtomicUsize>,
    max_requests: usize,
}

#[derive(Debug)]
pub struct Quota {
    requests: Arc<Semaphore>,
    max_requests: usize,
    bytes: AtomicUsize,
    total_bytes: Arc<AtomicUsize>,
    thread: Arc<Semaphore>,
    /// When a VM last failed under an unbounded grammar of this client's.
    grammar_fault: Mutex<Option<Instant>>,
}

/// Memory that is counted against a client, until this is dropped.
#[derive(Debug)]
pub struct Memory {
    quota: Arc<Quota>,
    bytes: usize,
}

impl Quotas {
    /// Quotas under which one client leaves half of the gateway's `connections` to the others.
    pub fn new(connections: usize) -> Self {
        Self {
            by_client: Mutex::default(),
            total_bytes: Arc::default(),
            max_requests: MAX_REQUESTS.min(connections / 2),
        }
    }

    pub fn of(&self, caller: &Caller) -> Arc<Quota> {
        let new = || Quota {
            requests: Semaphore::new(self.max_requests).into(),
            max_requests: self.max_requests,
            bytes: 0.into(),
            total_bytes: Arc::clone(&self.total_bytes),
            thread: Semaphore::new(1).into(),
            grammar_fault: Mutex::default(),
        };
        Arc::clone(
            self.by_client
                .lock()
                .entry(caller.name().into())
                .or_insert_with(|| new().into()),
        )
    }
}

impl Quota {
    /// Takes a place for one request.
    pub fn enter(&self) -> Result<OwnedSemaphorePermit, Failure> {
        Arc::clone(&self.requests).try_acquire_owned().map_err(|_| {
            let message = format!(
                "this key has {} requests open already; try again later",
                self.max_requests
            );
            Failure::busy(message, Duration::ZERO)
        })
    }

    pub fn note_grammar_fault(&self) {
        *self.grammar_fault.lock() = Some(Instant::now());
    }

    /// Fails for a while after a [fault](Self::note_grammar_fault), so that a client that tries again does
    /// not end the next VM too. The guest's driver limits a grammar's work, but not every VM has that.
    pub fn check_grammar(&self) -> Result<(), Failure> {
        let Some(left) = self
            .grammar_fault
            .lock()
            .and_then(|at| GRAMMAR_BAN.checked_sub(at.elapsed()))
        else {
            return Ok(());
        };
        let message = "a VM has failed under a grammar or a recursive schema of this key's, so those are refused for 10 minutes";
        Err(
            Failure::new(StatusCode::TOO_MANY_REQUESTS, "grammar_failed", message)
                .retry_after(left),
        )
    }

    pub fn memory(self: &Arc<Self>) -> Memory {
        Memory {
            quota: Arc::clone(self),
            bytes: 0,
        }
    }
}

impl Memory {
    pub fn quota(&self) -> &Quota {
        &self.quota
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), Failure> {
        let Quota {
            bytes: own,
            total_bytes: total,
            ..
        } = &*self.quota;
        let (own_after, total_after) = (own.load(Relaxed) + bytes, total.load(Relaxed) + bytes);
        let busy = |whose, most| {
            Failure::busy(
                format!("{whose} hold {most} bytes of memory already; try again later"),
                Duration::ZERO,
            )
        };
        if self.bytes + bytes > MAX_BYTES {
            return Err(Failure::too_large(format!(
                "the request and its answer take over {MAX_BYTES} bytes of memory"
            )));
        }
        if own_after > MAX_BYTES {
            return Err(busy("this key's requests", MAX_BYTES));
        }
        if own_after > GUARANTEED_BYTES && total_after > MAX_TOTAL_BYTES {
            return Err(busy("requests", MAX_TOTAL_BYTES));
        }
        own.fetch_add(bytes, Relaxed);
        total.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
        Ok(())
    }

    pub fn clear(&mut self) {
        *self = self.quota.memory();
    }

    /// Does `work` on what this counts: on this thread if that is quicker than waking another, and otherwise
    /// on [another](Self::blocking).
    pub async fn blocking_if_large<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        match self.bytes <= 256 << 10 {
            true => work(),
            false => self.blocking(work).await,
        }
    }

    /// Does `work` on another thread, after the client's earlier work.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let turn = Arc::clone(&self.quota.thread).acquire_owned().await;
        vmm::blocking(move || (work(), turn).0).await
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.quota.bytes.fetch_sub(self.bytes, Relaxed);
        self.quota.total_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_at_its_limits_leaves_room_for_another() {
        let quotas = Quotas::new(4);
        let [greedy, other] =
            [Caller::Owner, Caller::Anonymous { alone: false }].map(|it| quotas.of(&it));
        let (_places, mut held) = (
            [greedy.enter().unwrap(), greedy.enter().unwrap()],
            greedy.memory(),
        );
        held.grow(MAX_BYTES).unwrap();
        assert!(greedy.enter().is_err() && greedy.memory().grow(1).is_err());
        assert!(other.enter().is_ok() && other.memory().grow(MAX_BYTES).is_ok());

        drop(held);
        assert!(greedy.memory().grow(MAX_BYTES).is_ok());
        quotas.total_bytes.store(MAX_TOTAL_BYTES, Relaxed);
        assert!(
            other.memory().grow(GUARANTEED_BYTES).is_ok()
                && other.memory().grow(GUARANTEED_BYTES + 1).is_err()
        );
    }
}
