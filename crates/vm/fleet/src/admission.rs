//! A VM's queue. It is fair between tenants, and keeps requests from filling the guest.
//!
//! llama-server parses and tokenises each request as it arrives, which takes many times the request's size.
//! A request that finds no free slot waits here too, where cancelling it costs nothing.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use plan::Capacity;
use prompts::Tenant;
use tokio::sync::{OwnedRwLockReadGuard, RwLock, RwLockWriteGuard, oneshot};
use vmm::{MEDIA_BYTES, text_budget};

/// What a request takes in a server.
#[derive(Clone, Copy, Debug)]
pub struct RequestSize {
    pub text_bytes: usize,
    pub media_bytes: usize,
    /// Whether the request runs the model, and so needs one of the server's slots.
    pub computes: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum TooLarge {
    #[error("the request, images aside, is over this VM's limit of {0} bytes")]
    Text(usize),
    #[error("the images are over the limit of {0} bytes")]
    Media(usize),
}

/// An amount of each resource: slots, the one place for a request that only tokenises, the bytes of text beyond
/// those that come with a slot, and the bytes of media.
type Amounts = [usize; 4];

#[derive(Debug)]
pub(crate) struct Admission {
    queue: Arc<Mutex<Queue>>,
    total: Amounts,
    /// The bytes of text that come with a slot. A request within them waits for nothing but the slot.
    slot_bytes: usize,
    /// A lock that each request in the server shares. It is fair, so a pause cannot be starved.
    running: Arc<RwLock<()>>,
}

/// A request's place in the server, until it is dropped.
#[derive(Debug)]
pub(crate) struct Permits {
    _ticket: Ticket,
    _running: OwnedRwLockReadGuard<()>,
}

/// An entry of the queue, which ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Ticket {
    queue: Arc<Mutex<Queue>>,
    number: u64,
}

#[derive(Debug, Default)]
struct Queue {
    free: Amounts,
    /// The requests that wait and those that have been let in, in their order of arrival.
    entries: Vec<Entry>,
    /// When each tenant was last let in, by `clock`.
    served: HashMap<Option<Tenant>, u64>,
    clock: u64,
}

#[derive(Debug)]
struct Entry {
    number: u64,
    tenant: Option<Tenant>,
    need: Amounts,
    /// `None` once the request has been let in.
    wake: Option<oneshot::Sender<()>>,
}

impl Admission {
    pub fn new(Capacity { ctx, parallel }: Capacity) -> Self {
        let shared = text_budget(ctx, 0) as usize;
        let total = [parallel.into(), 1, shared, MEDIA_BYTES as usize];
        Self {
            queue: Arc::new(Mutex::new(Queue {
                free: total,
                ..Queue::default()
            })),
            total,
            slot_bytes: text_budget(ctx, 1) as usize - shared,
            running: Arc::default(),
        }
    }

    /// Blocks until the requests in the server have left it. Others wait until the guard is dropped.
    pub fn pause(&self) -> RwLockWriteGuard<'_, ()> {
        self.running.blocking_write()
    }

    /// Takes the slots that no request has, without waiting, and returns their number.
    pub fn take_free_slots(&self) -> (Ticket, usize) {
        let mut queue = self.queue.lock();
        let count = std::mem::take(&mut queue.free[0]);
        let number = queue.push(None, [count, 0, 0, 0], None);
        (self.ticket(number), count)
    }

    /// Waits for room, in turn. A request that `is_exclusive` waits for all the slots.
    pub async fn admit(
        &self,
        tenant: Option<Tenant>,
        size: RequestSize,
        is_exclusive: bool,
    ) -> Result<Permits, TooLarge> {
        let [all_slots, _, shared, media] = self.total;
        let slots = if is_exclusive {
            all_slots
        } else {
            size.computes.into()
        };
        let own = if size.computes { self.slot_bytes } else { 0 };
        if size.text_bytes > own + shared {
            return Err(TooLarge::Text(own + shared));
        }
        if size.media_bytes > media {
            return Err(TooLarge::Media(media));
        }
        let need = [
            slots,
            (!size.computes).into(),
            size.text_bytes.saturating_sub(own),
            size.media_bytes,
        ];
        let (wake, turn) = oneshot::channel();
        let ticket = self.ticket(self.queue.lock().push(tenant, need, Some(wake)));
        turn.await.expect("an entry lasts as long as its ticket");
        Ok(Permits {
            _ticket: ticket,
            _running: Arc::clone(&self.running).read_owned().await,
        })
    }

    fn ticket(&self, number: u64) -> Ticket {
        Ticket {
            queue: Arc::clone(&self.queue),
            number,
        }
    }
}

impl Queue {
    fn push(
        &mut self,
        tenant: Option<Tenant>,
        need: Amounts,
        wake: Option<oneshot::Sender<()>>,
    ) -> u64 {
        self.clock += 1;
        let number = self.clock;
        self.entries.push(Entry {
            number,
            tenant,
            need,
            wake,
        });
        self.dispatch();
        number
    }

    fn dispatch(&mut self) {
        while let Some(index) = self.next() {
            let entry = &mut self.entries[index];
            (self.free.iter_mut().zip(entry.need)).for_each(|(free, need)| *free -= need);
            self.clock += 1;
            self.served.insert(entry.tenant.clone(), self.clock);
            entry.wake.take().map(|wake| wake.send(()));
        }
    }

    /// The next request to let in: the oldest of the tenant that has the fewest slots, and was served longest
    /// ago. If it does not fit, only those that need nothing of what it lacks may pass it.
    fn next(&self) -> Option<usize> {
        let mut slots = HashMap::<_, usize>::new();
        for entry in self.entries.iter().filter(|entry| entry.wake.is_none()) {
            *slots.entry(&entry.tenant).or_default() += entry.need[0];
        }
        let mut waiting = Vec::from_iter(
            self.entries
                .iter()
                .enumerate()
                .filter(|(_, it)| it.wake.is_some()),
        );
        waiting.sort_by_cached_key(|(_, it)| {
            (
                slots.get(&it.tenant).copied().unwrap_or(0),
                self.served.get(&it.tenant),
            )
        });
        let mut free = self.free;
        let fits = |(_, entry): &(usize, &Entry)| {
            let lacking = free
                .iter_mut()
                .zip(entry.need)
                .filter(|(free, need)| **free < *need);
            lacking.map(|(free, _)| *free = 0).count() == 0
        };
        waiting.into_iter().find(fits).map(|(index, _)| index)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut queue = self.queue.lock();
        let index = queue
            .entries
            .iter()
            .position(|entry| entry.number == self.number);
        let entry = queue
            .entries
            .remove(index.expect("an entry lasts as long as its ticket"));
        if entry.wake.is_none() {
            (queue.free.iter_mut().zip(entry.need)).for_each(|(free, need)| *free += need);
        }
        queue.dispatch();
    }
}
