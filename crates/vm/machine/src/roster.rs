//! Which VM a target's requests go to, and when a new one is started.
//!
//! A target may have two VMs for a while: one that is retired and finishes its requests, and its
//! successor, which takes the new ones.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use plan::Pressure;

use crate::named::Registry;
use crate::scheduler::{Cores, SchedParams, Scheduler};
use crate::snapshot::SnapshotCache;
use crate::vm::{AfterDrain, Origin};
use crate::{Error, Home, Limits, QueuedRequest, Refusal, Target, Vm};

/// A request sits out this much of a back-off. For a longer one it is turned away.
const MAX_WAIT: Duration = Duration::from_secs(4);

/// Why a VM was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StartReason {
    Startup,
    Request,
    /// It is to replace one that is serving.
    Switch,
    /// The one before it crashed.
    Restart,
}

impl StartReason {
    /// Whether other VMs are suspended to make room for it.
    pub fn evicts(self) -> bool {
        matches!(self, Self::Request | Self::Switch)
    }
}

#[derive(Debug)]
pub(crate) struct Roster {
    pub home: Home,
    pub limits: Limits,
    pub cores: Cores,
    pub scheduler: Scheduler,
    /// Its devices take their turns with those of the home's gateway, if that is running.
    pub is_visitor: bool,
    pub public: OnceLock<Public>,
    vms: Mutex<Vms>,
}

/// It is the roster of the home's gateway. No other suspends VMs, or resumes those that are.
#[derive(Debug)]
pub(crate) struct Public {
    pub pressure_file: Option<PathBuf>,
}

/// A VM that is to replace another of its name. It is stopped unless it is adopted.
pub(crate) struct Trial<'a> {
    roster: &'a Roster,
    lease: QueuedRequest,
}

impl Trial<'_> {
    pub fn vm(&self) -> &Vm {
        self.lease.vm()
    }

    pub fn adopt(self) {
        self.vm().is_on_trial.store(false, Ordering::SeqCst);
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        if self.vm().is_on_trial.load(Ordering::SeqCst) {
            self.vm().stop();
            self.roster
                .vms()
                .list
                .retain(|vm| !Arc::ptr_eq(vm, self.lease.vm()));
        }
    }
}

#[derive(Debug, Default)]
struct Vms {
    /// The oldest first. One that has ended stays, for its log, until it has a successor.
    list: Vec<Arc<Vm>>,
    closed: bool,
}

impl Vms {
    /// One on trial counts only for its own `revision`, whose record is written just before it is
    /// adopted. Meanwhile a VM of the old record may have been started after it.
    fn latest(&self, name: &str, revision: Option<u64>) -> Option<Arc<Vm>> {
        let is_due =
            |vm: &Vm| !vm.is_on_trial.load(Ordering::SeqCst) || vm.target.revision() == revision;
        let named = self
            .list
            .iter()
            .filter(|vm| vm.target.name() == name && is_due(vm));
        let rank = |vm: &&Arc<Vm>| {
            let is_open = vm.demand().retired.is_none() && !vm.has_ended();
            is_open.then(|| vm.target.revision())
        };
        named.max_by_key(rank).cloned()
    }
}

impl Roster {
    pub fn new(home: Home, limits: Limits) -> Self {
        let cores = Cores::without(limits.reserve_cores);
        Self {
            home,
            limits,
            scheduler: Scheduler::new(&cores, limits.bandwidth),
            cores,
            is_visitor: false,
            public: OnceLock::new(),
            vms: Mutex::default(),
        }
    }

    /// `None` if there are no automatic snapshots.
    pub fn shelf(&self) -> Option<SnapshotCache> {
        let budget = self.limits.snapshot_budget;
        (budget > 0).then(|| SnapshotCache::new(&self.home, budget))
    }

    /// Where a VM is kept while it is suspended, if we do that.
    pub fn suspended(&self, name: &str) -> Option<PathBuf> {
        self.public
            .get()
            .and(self.shelf())
            .map(|shelf| shelf.suspended(name))
    }

    pub fn is_suspending(&self, name: &str) -> bool {
        let is_it = |vm: &Arc<Vm>| vm.target.name() == name && !vm.has_ended();
        self.all()
            .into_iter()
            .filter(is_it)
            .any(|vm| vm.unwanted() == Some(AfterDrain::Suspend))
    }

    pub fn pressure(&self) -> Option<Pressure> {
        Pressure::here(self.public.get()?.pressure_file.as_deref())
    }

    /// A new device's link to its scheduler.
    pub fn enrol(&self, target: &Target, threads: u16) -> Result<UnixStream, Error> {
        let params = SchedParams {
            shares: target.settings.shares().into(),
            threads,
            // A number that was asked for is kept, as the rounding of the engine's attention depends on it.
            fewest_threads: target.settings.threads.map_or(1, |_| threads),
            bytes_per_s: target.settings.bandwidth_limit.unwrap_or(0),
        };
        let visit = self
            .is_visitor
            .then(|| Scheduler::enrol_at(&self.home.dir, params));
        match visit {
            Some(Ok(link)) => Ok(link),
            _ => Ok(self.scheduler.enrol(params)?),
        }
    }

    fn vms(&self) -> MutexGuard<'_, Vms> {
        self.vms.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn all(&self) -> Vec<Arc<Vm>> {
        self.vms().list.clone()
    }

    pub fn lease(
        self: &Arc<Self>,
        target: &Target,
        reason: StartReason,
    ) -> Result<QueuedRequest, Refusal> {
        let mut vms = self.vms();
        let mut failure = None;
        if let Some(latest) = vms.latest(target.name(), target.revision()) {
            if latest.target.is_outdated_by(target) {
                latest.retire(AfterDrain::Stop, "its name now stands for something else");
            } else if let Some(lease) = QueuedRequest::take(&latest, self.limits.queue) {
                return lease;
            } else {
                failure = latest.failure();
            }
        }
        if let Some(failure) = failure.as_ref().filter(|failure| failure.wait() > MAX_WAIT) {
            return Err(Refusal::Resting {
                cause: failure.cause.clone(),
                retry_after: failure.wait(),
            });
        }
        let origin = Origin {
            reason,
            failure,
            snapshot: None,
        };
        let vm = Vm::new(target.clone(), origin, Instant::now());
        // Before it starts, so that it cannot end without this caller hearing why.
        let lease = QueuedRequest::take(&vm, self.limits.queue).expect("a new VM takes requests");
        self.start(&mut vms, vm)
            .map_err(|cause| Refusal::Failed(cause.to_string()))?;
        lease
    }

    /// A hold on the VM of that name, if one takes requests. None is started for it.
    pub fn hold(&self, name: &str) -> Option<QueuedRequest> {
        let latest = self.vms().latest(name, None)?;
        QueuedRequest::take(&latest, u16::MAX)?.ok()
    }

    /// Starts a VM beside the one of its name, from `snapshot` if that is given.
    pub fn try_out(
        self: &Arc<Self>,
        target: Target,
        snapshot: Option<PathBuf>,
    ) -> Result<Trial<'_>, Error> {
        let origin = Origin {
            reason: StartReason::Switch,
            failure: None,
            snapshot,
        };
        let vm = Vm::new(target, origin, Instant::now());
        let lease = QueuedRequest::take(&vm, 0)
            .and_then(Result::ok)
            .expect("a new VM takes a request");
        self.start(&mut self.vms(), vm)?;
        Ok(Trial {
            roster: self,
            lease,
        })
    }

    /// Replaces a VM that has crashed, unless a request has done so or it has been stopped.
    pub fn restart(self: &Arc<Self>, crashed: &Arc<Vm>) {
        let mut vms = self.vms();
        let latest = vms.latest(crashed.target.name(), None);
        let is_latest = latest.is_some_and(|vm| Arc::ptr_eq(&vm, crashed));
        let Some(failure) = crashed.failure().filter(|_| is_latest) else {
            return;
        };
        let origin = Origin {
            reason: StartReason::Restart,
            failure: Some(failure),
            snapshot: None,
        };
        let vm = Vm::new(crashed.target.clone(), origin, crashed.demand().last);
        // If even that fails, the crashed one stays listed, and the next request tries again.
        drop(self.start(&mut vms, vm));
    }

    /// Lets go of ended VMs whose name has been removed. No successor would ever replace them.
    pub fn forget_removed(&self) {
        let registry = Registry::new(&self.home);
        let is_gone = |vm: &Arc<Vm>| {
            vm.has_ended() && vm.target.record.is_some() && !registry.exists(vm.target.name())
        };
        self.vms().list.retain(|vm| !is_gone(vm));
    }

    fn start(self: &Arc<Self>, vms: &mut Vms, vm: Arc<Vm>) -> Result<(), Error> {
        if vms.closed {
            return Err(Error::Stopped);
        }
        vm.start(Arc::clone(self))?;
        vms.list
            .retain(|old| !(old.has_ended() && old.target.name() == vm.target.name()));
        vms.list.push(vm);
        Ok(())
    }

    pub fn close(&self) {
        let mut vms = self.vms();
        vms.closed = true;
        let all = vms.list.clone();
        drop(vms);
        all.iter().for_each(|vm| vm.stop());
        if self.public.get().is_some() {
            Scheduler::forget(&self.home.dir);
        }
    }
}
