//! One run of one model, from its start to its end.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use control::Meter;
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::admission::Admission;
use crate::drivers::qemu::Guest;
use crate::drivers::{Accel, lume};
use crate::fit::Footprint;
use crate::group::{ProcessGroup, Stop};
use crate::roster::{Roster, StartReason};
use crate::shares::DeviceTimeSplit;
use crate::{Error, Idle, Kernels, Log, Refusal, RunDir, SocketPath, Span, Target, supervisor};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Starting,
    Running,
    /// It was never started, for lack of memory.
    NoRoom(String),
    Failed(Failure),
    Stopped,
}

impl State {
    pub fn cause(&self) -> Option<String> {
        match self {
            Self::Starting | Self::Running => None,
            Self::NoRoom(cause) | Self::Failed(Failure { cause, .. }) => Some(cause.clone()),
            Self::Stopped => Some(Error::Stopped.to_string()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub cause: String,
    /// How many of the target's VMs have failed in a row, with this one.
    pub streak: u32,
    /// When the next may start.
    pub retry_at: Instant,
}

impl Failure {
    pub fn wait(&self) -> Duration {
        self.retry_at.saturating_duration_since(Instant::now())
    }
}

#[derive(Debug)]
pub(crate) struct Origin {
    pub reason: StartReason,
    /// Of the VM before it.
    pub failure: Option<Failure>,
    /// The snapshot that it must resume from.
    pub snapshot: Option<PathBuf>,
}

/// What becomes of a retired VM, once it has answered the requests that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AfterDrain {
    Stop,
    /// If its driver can save it.
    Suspend,
}

/// Who wants a VM. One lock covers it all, so no request is let into one that is about to stop.
#[derive(Debug)]
pub(crate) struct Demand {
    pub leases: usize,
    pub shares: DeviceTimeSplit,
    /// When it was last wanted.
    pub last: Instant,
    /// How long its latest request took.
    pub last_turn: Duration,
    /// It takes no new requests.
    pub retired: Option<AfterDrain>,
}

#[derive(Debug)]
pub(crate) struct Place {
    pub socket: SocketPath,
    pub dir: RunDir,
}

/// What its driver made of it.
#[derive(Debug)]
pub(crate) struct BootInfo {
    pub accel: Accel,
    pub guest_memory: Option<u64>,
    pub meter: Option<File>,
    pub kernels: Kernels,
    pub is_resumed: bool,
}

#[derive(Debug)]
pub struct Vm {
    pub target: Target,
    pub(crate) origin: Origin,
    pub(crate) state: watch::Sender<State>,
    pub(crate) group: Arc<ProcessGroup>,
    /// What it needs of the host, once that has been found for it.
    pub(crate) memory: OnceLock<Footprint>,
    pub(crate) place: OnceLock<Place>,
    pub(crate) facts: OnceLock<BootInfo>,
    pub(crate) admission: OnceLock<Admission>,
    /// It is to replace another of its name, and gets no requests until it has.
    pub(crate) is_on_trial: AtomicBool,
    pub(crate) paged_out: AtomicU64,
    demand: Mutex<Demand>,
    /// What can be saved of it, while it runs.
    guest: Mutex<Option<Guest>>,
    /// Its macOS guest, from before it boots.
    mac: Mutex<Option<lume::Guest>>,
    warnings: Mutex<Vec<String>>,
}

impl Vm {
    pub(crate) fn new(target: Target, origin: Origin, wanted: Instant) -> Arc<Self> {
        Arc::new(Self {
            is_on_trial: (origin.reason == StartReason::Switch).into(),
            paged_out: 0.into(),
            guest: Mutex::default(),
            mac: Mutex::default(),
            warnings: Mutex::default(),
            target,
            origin,
            state: watch::Sender::new(State::Starting),
            group: Arc::default(),
            memory: OnceLock::new(),
            place: OnceLock::new(),
            facts: OnceLock::new(),
            admission: OnceLock::new(),
            demand: Mutex::new(Demand {
                leases: 0,
                shares: DeviceTimeSplit::default(),
                last: wanted,
                last_turn: Duration::ZERO,
                retired: None,
            }),
        })
    }

    /// Returns at once: all that is slow is done on the VM's own thread.
    pub(crate) fn start(self: &Arc<Self>, roster: Arc<Roster>) -> Result<(), Error> {
        let vm = Arc::clone(self);
        std::thread::Builder::new()
            .name("supervisor".into())
            .spawn(move || supervisor::main(&roster, &vm))?;
        Ok(())
    }

    /// Blocks until its processes are gone.
    pub fn stop(&self) {
        self.retire(AfterDrain::Stop, "it is being stopped");
        self.end(State::Stopped);
        // Also if it had failed, so that it leaves the list and is not restarted.
        self.state.send_replace(State::Stopped);
    }

    pub(crate) fn end(&self, state: State) {
        self.group.stop(Stop::Asked);
        // That is the guest's memory. This also waits for a snapshot that is being written.
        self.guest().take();
        self.mac().take();
        self.state.send_if_modified(|current| {
            let first = current.cause().is_none();
            if first {
                self.note(&state.cause().unwrap_or_default());
                *current = state;
            }
            first
        });
        self.log().close();
        if let Some(place) = self.place.get() {
            drop(std::fs::remove_dir_all(place.dir.path()));
        }
    }

    pub(crate) fn demand(&self) -> MutexGuard<'_, Demand> {
        self.demand.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn guest(&self) -> MutexGuard<'_, Option<Guest>> {
        self.guest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn mac(&self) -> MutexGuard<'_, Option<lume::Guest>> {
        self.mac.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn warnings(&self) -> MutexGuard<'_, Vec<String>> {
        self.warnings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One that is to stop is never suspended after all.
    pub(crate) fn retire(&self, fate: AfterDrain, why: &str) {
        let mut demand = self.demand();
        if demand.retired.is_none() {
            self.note(&format!("It takes no more requests: {why}"));
        }
        if demand.retired != Some(AfterDrain::Stop) {
            demand.retired = Some(fate);
        }
    }

    /// Its fate if it is retired or idle, with no request left. From then on it takes none.
    pub(crate) fn unwanted(&self) -> Option<AfterDrain> {
        let mut demand = self.demand();
        if demand.leases > 0 {
            return None;
        }
        if let (None, Some(Idle::After(Span(time)))) = (demand.retired, self.target.settings.idle)
            && demand.last.elapsed() >= time
        {
            demand.retired = Some(AfterDrain::Suspend);
            self.note(&format!("It has been idle for {} s", time.as_secs()));
        }
        demand.retired
    }

    /// Does now what its supervisor would do within a second, if it is [unwanted](Self::unwanted).
    pub(crate) fn hasten(&self) {
        match self.unwanted() {
            Some(AfterDrain::Suspend) if *self.state.borrow() == State::Running => {
                self.group.nudge()
            }
            Some(_) => self.end(State::Stopped),
            None => {}
        }
    }

    /// Waits until it serves, or has failed to.
    pub async fn ready(&self) -> Result<(), Refusal> {
        match self.state_once(|state| *state != State::Starting).await {
            State::NoRoom(cause) => Err(Refusal::NoRoom(cause)),
            state => state.cause().map(Refusal::Failed).map_or(Ok(()), Err),
        }
    }

    /// Why it has ended. For callers who lost a connection, and so may know a moment before we do.
    pub async fn cause_of_death(&self) -> Option<String> {
        let ended = self.state_once(|state| state.cause().is_some());
        let state = tokio::time::timeout(Duration::from_secs(2), ended).await;
        state.ok()?.cause()
    }

    async fn state_once(&self, condition: impl Fn(&State) -> bool) -> State {
        let mut states = self.state.subscribe();
        let state = states.wait_for(condition).await;
        state.expect("we hold the sender").clone()
    }

    pub fn has_ended(&self) -> bool {
        !matches!(*self.state.borrow(), State::Starting | State::Running)
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        match &*self.state.borrow() {
            State::Failed(failure) => Some(failure.clone()),
            _ => None,
        }
    }

    /// A new connection to its llama-server.
    pub async fn connect(&self) -> std::io::Result<UnixStream> {
        let place = self.place.get().filter(|_| !self.has_ended());
        UnixStream::connect(&place.ok_or(std::io::ErrorKind::NotConnected)?.socket).await
    }

    pub fn log(&self) -> &Log {
        &self.group.log
    }

    pub(crate) fn note(&self, text: &str) {
        self.log().add("nearmetal", text.as_bytes());
    }

    /// Tells the user in the gateway's log, in the VM's and in `ps`.
    pub(crate) fn warn(&self, text: impl ToString) {
        let text = text.to_string();
        tracing::warn!("{}: {text}", self.target.name());
        self.note(&format!("Warning: {text}"));
        self.warnings().push(text);
    }

    pub(crate) fn meter(&self) -> Option<Meter> {
        self.facts.get()?.meter.as_ref().map(Meter::read)
    }

    /// How long its device has worked.
    pub(crate) fn busy(&self) -> Duration {
        Duration::from_nanos(self.meter().map_or(0, |meter| meter.busy_ns))
    }
}
