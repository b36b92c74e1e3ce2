//! A request's way through the fleet: into a VM's queue, then into its server.

use std::sync::Arc;
use std::time::Duration;

use home::Target;
use models::Task;
use prompts::{Prompt, Wanted};
use tokio::net::UnixStream;
use tokio::time::Instant;

use crate::admission::Permits;
use crate::slots::{Lease, SlotRequest};
use crate::vm::{AfterDrain, StartReason};
use crate::{Fleet, Refusal, RequestSize, Vm};

/// The longest back-off that a request waits out. For a longer one it is turned away.
const MAX_WAIT: Duration = Duration::from_secs(4);

impl Fleet {
    /// Waits until the target's VM is up and has room for the request, gets a slot ready if the request
    /// generates text, and connects.
    pub async fn admit(
        self: &Arc<Self>,
        target: &Target,
        size: RequestSize,
        slot: Option<SlotRequest>,
    ) -> Result<(ActiveRequest, UnixStream), Refusal> {
        let mut may_retry = true;
        loop {
            let queued = self.enqueue(target)?;
            let vm = Arc::clone(queued.vm());
            let is_exclusive = is_exclusive(&vm.target, size, slot.as_ref());
            let active = queued
                .activate(size, slot.as_ref().map_or(1, |it| it.answers), is_exclusive)
                .await?;
            // A task of its own, as a slot must not be given back while the server may still act on it.
            let prepared =
                tokio::spawn(active.prepare(Arc::clone(self), slot.clone(), is_exclusive));
            let symptom = match prepared.await.ok().flatten() {
                Some(active) => match vm.instance.connect().await {
                    Ok(stream) => return Ok((active, stream)),
                    Err(symptom) => symptom.to_string(),
                },
                None => "llama-server does not clear its slot".into(),
            };
            let cause = vm.exit_reason().await.unwrap_or(symptom);
            // The VM crashed before it saw this request, which may just as well go to the next VM.
            if !(std::mem::take(&mut may_retry) && vm.failure().is_some()) {
                return Err(Refusal::Failed(cause));
            }
        }
    }

    /// Takes a place in the queue of the target's VM. If there is no such VM, one is started, and
    /// others may be evicted for it. The start goes on whether or not anyone waits for it.
    pub fn enqueue(self: &Arc<Self>, target: &Target) -> Result<QueuedRequest, Refusal> {
        self.enqueue_for(target, StartReason::Request)
    }

    pub(crate) fn enqueue_for(
        self: &Arc<Self>,
        target: &Target,
        reason: StartReason,
    ) -> Result<QueuedRequest, Refusal> {
        let (mut table, mut failure) = (self.table.lock(), None);
        if let Some(current) = table.current(&target.id(), target.revision()) {
            if current.target.is_outdated_by(target) {
                current.drain(AfterDrain::Stop, "its name now stands for something else");
            } else if let Some(queued) = QueuedRequest::new(&current, self.config.max_queue) {
                return queued;
            } else {
                failure = current.failure();
            }
        }
        if let Some(failure) = failure.take_if(|failure| failure.wait() > MAX_WAIT) {
            let (retry_after, cause) = (failure.wait(), failure.cause);
            return Err(Refusal::BackingOff { cause, retry_after });
        }
        let vm = self.create(target, reason, failure);
        // Before the start, so that the VM cannot end without this caller hearing why.
        let queued = QueuedRequest::new(&vm, 0).expect("a new VM takes a request");
        self.start(&mut table, &vm);
        queued
    }
}

/// Whether a request needs all of a VM's slots, as the server would put it where other requests do not
/// expect it. An embedder's inputs go in any slot, but use nothing that they find there.
fn is_exclusive(target: &Target, size: RequestSize, slot: Option<&SlotRequest>) -> bool {
    let is_unusual = match (slot, target.model.task) {
        (Some(request), Task::Generation) => request.answers > 1,
        // Without such a flag, the server refuses to embed.
        (None, Task::Generation) => {
            let enables = |flag: &String| {
                ["embed", "embd", "rerank"]
                    .iter()
                    .any(|it| flag.contains(it))
            };
            target.settings.flags.iter().any(enables)
        }
        (Some(_), _) => true,
        (None, _) => false,
    };
    size.computes && is_unusual && !target.settings.is_plain
}

/// A request's place in a VM's queue. While it lasts, the VM is neither idle nor drained.
#[derive(Debug)]
pub struct QueuedRequest(Arc<Vm>);

impl QueuedRequest {
    /// `None` if the VM takes no more requests.
    pub(crate) fn new(vm: &Arc<Vm>, max_queue: u16) -> Option<Result<Self, Refusal>> {
        let slots = vm.capacity().unwrap_or_default().parallel;
        let slots = vm.target.settings.parallel.unwrap_or(slots);
        vm.update(|demand| {
            if demand.draining.is_some() || vm.has_ended() {
                return None;
            }
            if demand.requests >= usize::from(max_queue) + usize::from(slots) {
                // About when the queue next moves.
                let retry_after = demand.last_duration / u32::from(slots);
                return Some(Err(Refusal::Full {
                    waiting: max_queue,
                    retry_after,
                }));
            }
            demand.requests += 1;
            Some(Ok(Self(Arc::clone(vm))))
        })
    }

    pub fn vm(&self) -> &Arc<Vm> {
        &self.0
    }

    /// Waits until the VM runs, and then for room in its server.
    async fn activate(
        self,
        size: RequestSize,
        answers: u64,
        is_exclusive: bool,
    ) -> Result<ActiveRequest, Refusal> {
        let place = self.0.start_queue.lock().await;
        self.0.ready().await?;
        drop(place);
        let slots = self.0.capacity().map_or(1, |it| it.parallel);
        if answers > slots.into() {
            return Err(Refusal::TooManyAnswers { answers, slots });
        }
        let permits = self.0.serving().admission.admit(size, is_exclusive).await?;
        let busy = self.0.device_time().unwrap_or_default();
        Ok(ActiveRequest {
            number: size
                .computes
                .then(|| self.0.update(|demand| demand.computing.join(busy))),
            since: Instant::now(),
            slot: None,
            other_slots: Vec::new(),
            _permits: permits,
            queued: self,
        })
    }
}

impl Drop for QueuedRequest {
    fn drop(&mut self) {
        self.0.update(|demand| {
            demand.requests -= 1;
            demand.last_used = Instant::now();
        });
    }
}

/// The right to have one request in a VM's llama-server.
#[derive(Debug)]
pub struct ActiveRequest {
    /// The request's number among those that share the device, if it computes.
    number: Option<u64>,
    since: Instant,
    /// The request's slot with its prompt, and the other slots if it is alone. They go before the permits.
    slot: Option<(Lease, Wanted)>,
    other_slots: Vec<Lease>,
    _permits: Permits,
    queued: QueuedRequest,
}

impl ActiveRequest {
    pub fn vm(&self) -> &Arc<Vm> {
        self.queued.vm()
    }

    /// Gets the slots ready. `None` if that fails.
    async fn prepare(
        mut self,
        fleet: Arc<Fleet>,
        request: Option<SlotRequest>,
        is_exclusive: bool,
    ) -> Option<Self> {
        let vm = Arc::clone(self.vm());
        if vm.target.model.task != Task::Generation && is_exclusive {
            // The inputs that it has embedded are in its slots.
            Lease::take_rest(&vm).iter_mut().for_each(Lease::forget);
        }
        if let Some(request) = request.filter(|_| !vm.target.settings.is_plain) {
            let (mut lease, entry) = Lease::take(&vm, &request);
            lease
                .prepare(&fleet, &request.wanted, entry)
                .await
                .then_some(())?;
            self.slot = Some((lease, request.wanted));
        }
        if is_exclusive {
            self.other_slots = Lease::take_rest(&vm);
            for lease in &mut self.other_slots {
                lease.save(&fleet).await;
                lease.forget();
            }
        }
        Some(self)
    }

    /// The slot that the request must be sent to. `None` if the server may choose.
    pub fn slot(&self) -> Option<usize> {
        Some(self.slot.as_ref()?.0.index)
    }

    /// Whether the slot with that index can hold no other request's work.
    pub fn owns(&self, index: usize) -> bool {
        self.slot() == Some(index) || self.other_slots.iter().any(|it| it.index == index)
    }

    /// Records the tokens that the request has left in its slot.
    pub fn record(&mut self, input: u32, output: u32) {
        if let Some((lease, wanted)) = self.slot.as_mut().filter(|_| input > 0) {
            lease.record(Prompt::new(wanted.clone(), input, output));
        }
    }

    /// How many of the requests that compute beside this one were there before it.
    pub fn rank(&self) -> Option<usize> {
        self.vm().demand().computing.rank(self.number?)
    }

    /// Ends the request, and returns its share of the device's time, if there is a device.
    pub fn finish(mut self) -> Option<Duration> {
        self.leave()
    }

    fn leave(&mut self) -> Option<Duration> {
        let busy = self.vm().device_time();
        let share = self.number.take().map(|number| {
            self.vm().update(|demand| {
                demand.last_duration = self.since.elapsed();
                demand.computing.leave(number, busy.unwrap_or_default())
            })
        });
        busy.map(|_| share.unwrap_or_default())
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        self.leave();
    }
}
