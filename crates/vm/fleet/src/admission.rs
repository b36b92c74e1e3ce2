//! Keeps requests from filling the guest. llama-server parses and tokenises each one as it arrives,
//! before it knows that the prompt is too long, and that takes many times the request's size.
//!
//! A request that finds no free slot waits here too, where cancelling it costs nothing.

use std::sync::Arc;

use plan::Capacity;
use tokio::sync::{
    OwnedRwLockReadGuard, OwnedSemaphorePermit, RwLock, RwLockWriteGuard, Semaphore,
};
use vmm::{MEDIA_BYTES, text_budget};

/// A request also takes a thread, so it counts as at least this much.
const LEAST_BYTES: u32 = 16 << 10;

/// What a request takes in a server.
#[derive(Clone, Copy, Debug)]
pub struct RequestSize {
    pub text_bytes: usize,
    pub media_bytes: usize,
    /// Whether the request runs the model, and so needs one of the server's slots.
    pub computes: bool,
}

#[derive(Debug)]
pub(crate) struct Admission {
    slots: Pool,
    text: Pool,
    media: Pool,
    /// A lock that each request in the server shares. It is fair, so a pause cannot be starved.
    running: Arc<RwLock<()>>,
}

/// A request's part of each pool, until it is dropped.
#[derive(Debug)]
pub(crate) struct Permits {
    _parts: [OwnedSemaphorePermit; 3],
    _running: OwnedRwLockReadGuard<()>,
}

#[derive(Debug, thiserror::Error)]
pub enum TooLarge {
    #[error(
        "the body, images aside, is over this VM's limit of {0} bytes, which is 1 MiB and 16 for each token of --ctx"
    )]
    Text(u32),
    #[error("the images are over the limit of {0} bytes")]
    Media(u32),
}

#[derive(Debug)]
struct Pool {
    free: Arc<Semaphore>,
    /// The most that one request may take.
    largest: u32,
}

impl Pool {
    fn new(size: u32, largest: u32) -> Self {
        Self {
            free: Arc::new(Semaphore::new(size as usize)),
            largest,
        }
    }

    fn part(&self, size: usize, error: fn(u32) -> TooLarge) -> Result<u32, TooLarge> {
        let size = u32::try_from(size).ok();
        size.filter(|&size| size <= self.largest)
            .ok_or(error(self.largest))
    }

    async fn take(&self, part: u32) -> OwnedSemaphorePermit {
        let taken = Arc::clone(&self.free).acquire_many_owned(part).await;
        taken.expect("the semaphore is never closed")
    }
}

impl Admission {
    pub fn new(
        Capacity {
            ctx,
            parallel: slots,
        }: Capacity,
    ) -> Self {
        Self {
            slots: Pool::new(slots.into(), slots.into()),
            text: Pool::new(text_budget(ctx, slots), text_budget(ctx, 1)),
            media: Pool::new(MEDIA_BYTES, MEDIA_BYTES),
            running: Arc::default(),
        }
    }

    /// Blocks until the requests in the server have left it. Others wait until the guard is dropped.
    pub fn pause(&self) -> RwLockWriteGuard<'_, ()> {
        self.running.blocking_write()
    }

    /// Takes the slots that no request has, without waiting.
    pub fn take_free_slots(&self) -> OwnedSemaphorePermit {
        let free = Arc::clone(&self.slots.free);
        let count = free.available_permits().try_into().unwrap_or(0);
        free.try_acquire_many_owned(count)
            .expect("the runtime has one thread")
    }

    /// Waits for room, in turn. A request that `is_exclusive` waits for all the slots.
    pub async fn admit(&self, size: RequestSize, is_exclusive: bool) -> Result<Permits, TooLarge> {
        let text = self.text.part(size.text_bytes, TooLarge::Text)?;
        let media = self.media.part(size.media_bytes, TooLarge::Media)?;
        Ok(Permits {
            _parts: [
                self.slots
                    .take(if is_exclusive {
                        self.slots.largest
                    } else {
                        size.computes.into()
                    })
                    .await,
                self.media.take(media).await,
                self.text.take(text.max(LEAST_BYTES)).await,
            ],
            _running: Arc::clone(&self.running).read_owned().await,
        })
    }
}
