//! A request's way through the fleet: into a VM's queue, then into its server.

use std::sync::Arc;
use std::time::Duration;

use home::Target;
use models::Task;
use plan::Capacity;
use prompts::{Prompt, Tenant, Wanted};
use tokio::net::UnixStream;
use tokio::time::Instant;

use crate::admission::Permits;
use crate::slots::{Lease, SlotRequest};
use crate::vm::{AfterDrain, StartReason};
use crate::{Cause, Fleet, Refusal, RequestSize, Vm};

/// The longest back-off that a request waits out. For a longer one it is turned away.
const MAX_WAIT: Duration = Duration::from_secs(4);

impl Fleet {
    /// Takes a place in the queue of the target's VM. If there is no such VM, one is started, and
    /// others may be evicted for it. The start goes on whether or not anyone waits for it.
    pub fn enqueue(self: &Arc<Self>, target: &Target, tenant: Tenant) -> Result<Request, Refusal> {
        Ok(Request {
            queued: self
                .enqueue_for(target, StartReason::Request, Some(tenant))?
                .into(),
            fleet: Arc::clone(self),
            may_move: true,
        })
    }

    pub(crate) fn enqueue_for(
        self: &Arc<Self>,
        target: &Target,
        reason: StartReason,
        tenant: Option<Tenant>,
    ) -> Result<QueuedRequest, Refusal> {
        let (mut table, mut failure) = (self.table.lock(), None);
        if let Some(current) = table.current(&target.id(), target.revision()) {
            if current.target.is_outdated_by(target) {
                current.drain(AfterDrain::Stop, "its name now stands for something else");
            } else if let Some(queued) =
                QueuedRequest::new(&current, tenant.clone(), self.config.max_queue)
            {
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
        let queued = QueuedRequest::new(&vm, tenant, 0).expect("a new VM takes a request");
        self.start(&mut table, &vm);
        queued
    }
}

/// A client's request. It goes to the server in one or more pieces, each of which waits its turn. All that
/// compute go to one VM.
#[derive(Debug)]
pub struct Request {
    fleet: Arc<Fleet>,
    queued: Arc<QueuedRequest>,
    /// Whether the request goes to the next VM if this one crashes.
    may_move: bool,
}

impl Request {
    pub fn vm(&self) -> &Arc<Vm> {
        self.queued.vm()
    }

    /// Waits until the VM runs, and returns its context and slots.
    pub async fn ready(&self) -> Result<Capacity, Refusal> {
        let _place = self.vm().start_queue.lock().await;
        self.vm().ready().await?;
        Ok(self.vm().capacity().unwrap_or_default())
    }

    /// Waits until the VM has room for a piece, gets a slot ready if the piece generates text, and connects.
    pub async fn admit(
        &mut self,
        size: RequestSize,
        slot: Option<SlotRequest>,
    ) -> Result<(ActiveRequest, UnixStream), Refusal> {
        loop {
            let refusal = match self.try_admit(size, slot.clone()).await {
                Ok(admitted) => {
                    self.may_move &= !size.computes;
                    return Ok(admitted);
                }
                Err(refusal) => refusal,
            };
            // The VM has served, and crashed before it saw this request, which may just as well go to the next.
            let vm = Arc::clone(self.vm());
            let has_crashed = matches!(refusal, Refusal::Failed(_))
                && vm.serving.get().is_some()
                && vm.has_failed();
            if !(has_crashed && std::mem::take(&mut self.may_move)) {
                return Err(refusal);
            }
            let tenant = self.queued.tenant.clone();
            self.queued = self
                .fleet
                .enqueue_for(&vm.target, StartReason::Request, tenant)?
                .into();
        }
    }

    async fn try_admit(
        &self,
        size: RequestSize,
        slot: Option<SlotRequest>,
    ) -> Result<(ActiveRequest, UnixStream), Refusal> {
        self.ready().await?;
        let vm = self.vm();
        // llama-server puts inputs in slots of its own choice. That matters where those hold prompts.
        let holds_prompts =
            vm.target.model.task == Task::Generation && !vm.target.settings.is_plain;
        let is_exclusive = size.computes && slot.is_none() && holds_prompts;
        let permits = vm
            .serving()
            .admission
            .admit(self.queued.tenant.clone(), size, is_exclusive)
            .await?;
        let meter = vm.instance.meter().unwrap_or_default();
        let active = ActiveRequest {
            number: size
                .computes
                .then(|| vm.update(|demand| demand.computing.join(&meter))),
            since: Instant::now(),
            slot: None,
            other_slots: Vec::new(),
            _permits: permits,
            queued: Arc::clone(&self.queued),
        };
        // A task of its own, as a slot must not be given back while the server may still act on it.
        let prepared = tokio::spawn(active.prepare(Arc::clone(&self.fleet), slot, is_exclusive));
        let symptom = match prepared.await.ok().flatten() {
            Some(active) => match vm.instance.connect().await {
                Ok(stream) => return Ok((active, stream)),
                Err(symptom) => symptom.to_string(),
            },
            None => "llama-server does not clear its slot".into(),
        };
        Err(Refusal::Failed(
            vm.exit_reason().await.unwrap_or(Cause::public(symptom)),
        ))
    }
}

/// A request's place in a VM's queue. While it lasts, the VM is neither idle nor drained.
#[derive(Debug)]
pub(crate) struct QueuedRequest {
    vm: Arc<Vm>,
    /// `None` for the fleet's own work.
    tenant: Option<Tenant>,
}

impl QueuedRequest {
    /// `None` if the VM takes no more requests. Each tenant may have `max_queue` requests waiting.
    pub fn new(
        vm: &Arc<Vm>,
        tenant: Option<Tenant>,
        max_queue: u16,
    ) -> Option<Result<Self, Refusal>> {
        let slots = vm.capacity().unwrap_or_default().parallel;
        let slots = vm.target.settings.parallel.unwrap_or(slots);
        vm.update(|demand| {
            if demand.draining.is_some() || vm.has_ended() {
                return None;
            }
            let own = demand.by_tenant.entry(tenant.clone()).or_default();
            if *own >= usize::from(max_queue) + usize::from(slots) {
                // About when the queue next moves.
                let retry_after = demand.last_duration / u32::from(slots);
                return Some(Err(Refusal::Full {
                    waiting: max_queue,
                    retry_after,
                }));
            }
            *own += 1;
            Some(Ok(Self {
                vm: Arc::clone(vm),
                tenant,
            }))
        })
    }

    pub fn vm(&self) -> &Arc<Vm> {
        &self.vm
    }
}

impl Drop for QueuedRequest {
    fn drop(&mut self) {
        self.vm.update(|demand| {
            demand
                .by_tenant
                .entry(self.tenant.take())
                .and_modify(|own| *own -= 1);
            demand.last_used = Instant::now();
        });
    }
}

/// The right to have one piece of a request in a VM's llama-server.
#[derive(Debug)]
pub struct ActiveRequest {
    /// The request's number among those that share the device, if it computes.
    number: Option<u64>,
    since: Instant,
    /// The request's slot with its prompt, and the other slots if it is alone. They go before the permits.
    slot: Option<(Lease, Wanted)>,
    other_slots: Vec<Lease>,
    _permits: Permits,
    queued: Arc<QueuedRequest>,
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

    /// Records how many tokens the request's slot holds by now. The count is the guest's, so it is capped.
    pub fn report_tokens(&self, tokens: u64) {
        if let Some((index, capacity)) = self.slot().zip(self.vm().capacity()) {
            let tokens = u32::try_from(tokens).unwrap_or(u32::MAX).min(capacity.ctx);
            let slots = &self.vm().serving().slots;
            slots.lock().set_active_tokens(index, tokens);
        }
    }

    /// Ends the request, which has had `input` tokens, `cached` of them at no cost, and has made `output`.
    /// Returns its share of the device's time, if there is a device.
    pub fn finish(mut self, input: u32, cached: u32, output: u32) -> Option<Duration> {
        if let Some((lease, wanted)) = self.slot.as_mut().filter(|_| input > 0) {
            lease.record(Prompt::new(wanted.clone(), input, output));
        }
        self.leave(input.saturating_sub(cached))
    }

    fn leave(&mut self, prompt_tokens: u32) -> Option<Duration> {
        let meter = self.vm().instance.meter();
        let share = self.number.take().map(|number| {
            self.vm().update(|demand| {
                demand.last_duration = self.since.elapsed();
                demand
                    .computing
                    .leave(number, prompt_tokens.into(), &meter.unwrap_or_default())
            })
        });
        meter.map(|_| share.unwrap_or_default())
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        if self.number.is_some() {
            self.leave(0);
        }
    }
}
