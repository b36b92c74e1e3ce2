//! One VM as the fleet sees it: its state, and the requests that want it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use home::Target;
use parking_lot::Mutex;
use plan::Capacity;
use prompts::{Cache, Contents, Origin, Slots, Tenant};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use vmm::Footprint;

use crate::admission::Admission;
use crate::device_time::DeviceTimeSplit;
use crate::instances::Instances;
use crate::{Cause, Refusal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Starting,
    Running,
    /// The VM was never started, for lack of memory.
    NoRoom(String),
    Failed(Failure),
    Stopped,
}

impl State {
    /// Why the VM has ended, if it has.
    pub fn cause(&self) -> Option<Cause> {
        match self {
            Self::Starting | Self::Running => None,
            Self::NoRoom(cause) => Some(Cause::public(cause.clone())),
            Self::Failed(failure) => Some(failure.cause.clone()),
            Self::Stopped => Some(vmm::Error::Stopped.into()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub cause: Cause,
    /// How many of the target's VMs have failed in a row, this one included.
    pub count: u32,
    /// When the next may start.
    pub retry_at: Instant,
}

impl Failure {
    /// What is left of the back-off.
    pub fn wait(&self) -> Duration {
        self.retry_at.saturating_duration_since(Instant::now())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StartReason {
    /// A command asked for the VM by name. Such VMs must fit together, so none evicts another.
    Command,
    Request,
    /// The VM is to replace one that is serving, and must resume from this snapshot if there is one.
    Replacement(Option<PathBuf>),
    /// The VM before it crashed.
    Restart,
}

impl StartReason {
    pub fn may_evict(&self) -> bool {
        matches!(self, Self::Request | Self::Replacement(_))
    }
}

/// What becomes of a VM that takes no new requests, once it has answered those that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AfterDrain {
    Stop,
    /// It is suspended if its driver can save it, and otherwise stopped.
    Suspend,
}

/// The requests for a VM. One lock covers them all, so none is let into a VM that is about to stop.
#[derive(Debug)]
pub(crate) struct Demand {
    /// The number of each tenant's requests, queued and active.
    pub by_tenant: HashMap<Option<Tenant>, usize>,
    /// The active requests that compute.
    pub computing: DeviceTimeSplit,
    pub last_used: Instant,
    /// How long the latest request took.
    pub last_duration: Duration,
    /// Set once the VM takes no new requests.
    pub draining: Option<AfterDrain>,
}

impl Demand {
    pub fn requests(&self) -> usize {
        self.by_tenant.values().sum()
    }
}

/// What a VM has once it serves.
#[derive(Debug)]
pub(crate) struct Serving {
    pub admission: Admission,
    pub slots: Mutex<Slots>,
    /// The prompt cache, which it shares with the VMs of its name before and after it.
    pub prompts: Arc<Cache>,
}

#[derive(Debug)]
pub struct Vm {
    pub target: Target,
    pub instance: Instances,
    pub(crate) reason: StartReason,
    /// The failure of the VM before this one.
    pub(crate) after: Option<Failure>,
    pub(crate) state: watch::Sender<State>,
    pub(crate) demand: watch::Sender<Demand>,
    /// The VM's memory, once that has been found for it.
    pub(crate) footprint: OnceLock<Footprint>,
    /// A fair lock, which keeps requests in their order while they wait for the start.
    pub(crate) start_queue: tokio::sync::Mutex<()>,
    /// Set before the VM runs.
    pub(crate) serving: OnceLock<Serving>,
    /// Whether the VM is a replacement that has not been accepted yet, and so gets no requests.
    pub(crate) is_candidate: AtomicBool,
    is_detached: AtomicBool,
    /// Held while an automatic snapshot is taken, so that none appears after a stop.
    pub(crate) saving: Mutex<()>,
}

impl Vm {
    pub(crate) fn new(
        target: Target,
        instance: Instances,
        reason: StartReason,
        after: Option<Failure>,
    ) -> Arc<Self> {
        Arc::new(Self {
            is_candidate: matches!(reason, StartReason::Replacement(_)).into(),
            target,
            instance,
            reason,
            after,
            state: watch::Sender::new(State::Starting),
            demand: watch::Sender::new(Demand {
                by_tenant: HashMap::new(),
                computing: DeviceTimeSplit::default(),
                last_used: Instant::now(),
                last_duration: Duration::ZERO,
                draining: None,
            }),
            footprint: OnceLock::new(),
            start_queue: tokio::sync::Mutex::default(),
            serving: OnceLock::new(),
            is_detached: false.into(),
            saving: Mutex::default(),
        })
    }

    /// The VM's context and slots, once they have been chosen.
    pub fn capacity(&self) -> Option<Capacity> {
        let planned = || Some(self.footprint.get()?.capacity);
        self.instance
            .info()
            .map(|info| info.capacity)
            .or_else(planned)
    }

    /// The GPU's memory that is reserved for the VM.
    pub(crate) fn gpu_bytes(&self) -> u64 {
        self.footprint.get().map_or(0, |it| it.gpu_bytes)
    }

    /// # Panics
    /// If the VM has never run.
    pub(crate) fn serving(&self) -> &Serving {
        self.serving.get().expect("it is set before the VM runs")
    }

    /// The prompt cache, and the origin of this VM's prompts. `None` if it has no use of one.
    pub(crate) fn prompt_cache(&self) -> Option<(&Arc<Cache>, &Origin)> {
        let origin = self.instance.info()?.origin.as_ref()?;
        let is_on =
            self.target.settings.prompt_cache() > 0 && !self.is_detached.load(Ordering::SeqCst);
        is_on.then_some((&self.serving.get()?.prompts, origin))
    }

    /// What the guest holds of its tenants.
    pub(crate) fn contents(&self) -> Contents {
        let at_start = || {
            self.instance
                .info()
                .map(|info| info.contents.clone())
                .unwrap_or_default()
        };
        self.serving
            .get()
            .map_or_else(at_start, |it| it.slots.lock().contents())
    }

    /// Keeps the VM from adding to the prompt cache, also from the requests that it still has.
    pub(crate) fn detach_prompts(&self) {
        self.is_detached.store(true, Ordering::SeqCst);
    }

    /// Keeps the prompts that some tenants have in the free slots from being used or saved.
    pub(crate) fn drop_prompts(&self, is_dropped: impl Fn(&Tenant) -> bool) {
        if let Some(serving) = self.serving.get() {
            serving.slots.lock().drop_prompts(is_dropped);
        }
    }

    pub(crate) fn demand(&self) -> watch::Ref<'_, Demand> {
        self.demand.borrow()
    }

    /// Changes the demand under its lock, and wakes the supervisor.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Demand) -> T) -> T {
        let mut result = None;
        self.demand
            .send_modify(|demand| result = Some(change(demand)));
        result.expect("the closure has run")
    }

    /// Turns new requests away. A VM that is to stop is never suspended after all.
    pub(crate) fn drain(&self, after: AfterDrain, why: &str) {
        self.update(|demand| {
            if demand.draining.is_none() {
                self.instance
                    .log()
                    .note(format_args!("It takes no more requests: {why}"));
            }
            if demand.draining != Some(AfterDrain::Stop) {
                demand.draining = Some(after);
            }
        });
    }

    /// What is due, if the VM is draining and has no request left.
    pub(crate) fn is_drained(&self) -> Option<AfterDrain> {
        let demand = self.demand();
        demand.draining.filter(|_| demand.requests() == 0)
    }

    /// Waits until the VM has drained. Going without a request for `idle_timeout` drains it too.
    pub(crate) async fn drained(&self, idle_timeout: Option<Duration>) -> AfterDrain {
        let mut changes = self.demand.subscribe();
        loop {
            if let Some(after) = self.is_drained() {
                return after;
            }
            let idle = Some(self.demand()).filter(|demand| demand.requests() == 0);
            let idle_for = idle.map(|demand| demand.last_used.elapsed());
            let Some((limit, idle_for)) = idle_timeout.zip(idle_for) else {
                drop(changes.changed().await);
                continue;
            };
            if timeout(limit.saturating_sub(idle_for), changes.changed())
                .await
                .is_err()
            {
                let why = format!("it has been idle for {} s", limit.as_secs());
                self.drain(AfterDrain::Suspend, &why);
            }
        }
    }

    /// Stops the VM now, and blocks until its processes are gone.
    pub(crate) fn stop(&self) {
        self.detach_prompts();
        self.drain(AfterDrain::Stop, "it is being stopped");
        self.end(State::Stopped);
        // Also if it had failed, so that it leaves the list.
        self.state.send_replace(State::Stopped);
    }

    /// Kills the processes, and keeps `state` unless the VM has ended already. It blocks.
    pub(crate) fn end(&self, state: State) {
        self.instance.stop_both();
        drop(self.saving.lock());
        self.state.send_if_modified(|current| {
            let is_first = current.cause().is_none();
            if is_first {
                self.instance.log().note(state.cause().unwrap_or_default());
                *current = state;
            }
            is_first
        });
        self.instance.log().close();
    }

    /// Waits until the VM serves, or has failed to.
    pub async fn ready(&self) -> Result<(), Refusal> {
        match self.wait_for(|state| *state != State::Starting).await {
            State::NoRoom(cause) => Err(Refusal::NoRoom(cause)),
            state => state.cause().map(Refusal::Failed).map_or(Ok(()), Err),
        }
    }

    /// Waits until the VM has ended, and says why.
    pub(crate) async fn ended(&self) -> Cause {
        let state = self.wait_for(|state| state.cause().is_some()).await;
        state.cause().unwrap_or_default()
    }

    /// Why the VM has ended, for a caller that lost its connection and so may know a moment early.
    pub async fn exit_reason(&self) -> Option<Cause> {
        timeout(Duration::from_secs(2), self.ended()).await.ok()
    }

    async fn wait_for(&self, condition: impl Fn(&State) -> bool) -> State {
        let mut states = self.state.subscribe();
        let state = states.wait_for(condition).await;
        state.expect("we hold the sender").clone()
    }

    pub(crate) fn has_ended(&self) -> bool {
        !matches!(*self.state.borrow(), State::Starting | State::Running)
    }

    /// Whether the VM takes new requests: it is not draining, and has not ended.
    pub(crate) fn is_open(&self) -> bool {
        self.demand().draining.is_none() && !self.has_ended()
    }

    pub(crate) fn is_candidate(&self) -> bool {
        self.is_candidate.load(Ordering::SeqCst)
    }

    /// Whether the VM has crashed or frozen, or has not started.
    pub fn has_failed(&self) -> bool {
        self.failure().is_some()
    }

    /// Whether the VM stands for one that has crashed, and that comes back without a request.
    pub(crate) fn is_restarting(&self) -> bool {
        let is_retried = self.serving.get().is_some() || self.reason == StartReason::Restart;
        let is_starting = *self.state.borrow() == State::Starting;
        let is_down = (is_starting && self.after.is_some()) || (self.has_failed() && is_retried);
        is_down && self.demand().draining.is_none()
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        match &*self.state.borrow() {
            State::Failed(failure) => Some(failure.clone()),
            _ => None,
        }
    }
}
