//! The targets of one gateway, by name, and the way to their VMs.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use models::Model;

use crate::named::Registry;
use crate::roster::{Public, Roster, StartReason};
use crate::scheduler::Scheduler;
use crate::snapshot::SnapshotCache;
use crate::{
    Error, Home, Idle, QueuedRequest, Refusal, Settings, Span, Status, Target, Vm, pressure,
};

/// For VMs that a request has started. Those that were asked for by name stay.
const DEFAULT_IDLE: Span = Span(Duration::from_secs(5 * 60));

/// What all the VMs of a fleet are held to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Requests that may wait for one VM, beside those that it is answering.
    pub queue: u16,
    /// The most that they may need together, however much the host has.
    pub memory: Option<u64>,
    /// Cores that they stay off.
    pub reserve_cores: u16,
    /// Bytes a second that their devices may read together, on the CPU.
    pub bandwidth: Option<u64>,
    /// The disk that automatic snapshots may take. With 0, none is taken or used.
    pub snapshot_budget: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            queue: 64,
            memory: None,
            reserve_cores: 0,
            bandwidth: None,
            snapshot_budget: 10_000_000_000,
        }
    }
}

#[derive(Debug)]
pub struct Fleet {
    pub(crate) roster: Arc<Roster>,
    /// For VMs of models. A named VM has its own.
    settings: Settings,
    /// The models that `serve` was given, each with the word that the user had for it.
    given: Vec<(String, Target)>,
    /// The named VMs that it was given. Their records may change.
    given_vms: Vec<String>,
}

impl Fleet {
    /// None of its VMs is started yet.
    pub fn new(home: Home, settings: Settings, given: Vec<(String, Model)>) -> Result<Self, Error> {
        Self::within(Limits::default(), home, settings, given)
    }

    pub fn within(
        limits: Limits,
        home: Home,
        settings: Settings,
        given: Vec<(String, Model)>,
    ) -> Result<Self, Error> {
        for (_, model) in &given {
            let clashes = |other: &Model| {
                other.name.eq_ignore_ascii_case(&model.name) && other.path != model.path
            };
            if given.iter().any(|(_, other)| clashes(other))
                || Registry::new(&home).exists(&model.name)
            {
                return Err(Error::Duplicate(model.name.clone()));
            }
        }
        let target = |(word, model)| (word, Target::new(model, settings.clone()));
        Ok(Self {
            roster: Arc::new(Roster::new(home, limits)),
            given: given.into_iter().map(target).collect(),
            given_vms: Vec::new(),
            settings,
        })
    }

    /// Adds named VMs to the targets that it was given.
    #[must_use]
    pub fn with_vms(mut self, names: Vec<String>) -> Self {
        self.given_vms = names;
        self
    }

    /// For one command's own use: a copy of `target` that leaves no trace in the original, and that
    /// takes turns with the gateway's VMs or else with this process's other copies.
    pub fn clone_of(limits: Limits, home: Home, mut target: Target) -> Self {
        static SCHEDULER: OnceLock<Scheduler> = OnceLock::new();
        let mut roster = Roster::new(home, limits);
        roster.scheduler = SCHEDULER.get_or_init(|| roster.scheduler.clone()).clone();
        roster.is_visitor = true;
        target.settings.idle = Some(Idle::Never);
        Self {
            roster: Arc::new(roster),
            settings: target.settings.clone(),
            given: vec![(target.name().into(), target)],
            given_vms: Vec::new(),
        }
    }

    /// Makes it the fleet of the home's gateway, which suspends VMs, watches the host's memory,
    /// and schedules the VMs of other commands too.
    pub fn publish(&self, pressure_file: Option<PathBuf>) -> Result<(), Error> {
        self.roster.public.get_or_init(|| Public { pressure_file });
        self.roster.scheduler.listen(&self.roster.home.dir)?;
        // What a killed gateway was writing. `prune` reports what cannot be removed.
        drop(Registry::new(&self.roster.home).prune());
        drop(SnapshotCache::new(&self.roster.home, 0).sweep());
        pressure::relieve(&self.roster)
    }

    /// Settles how long it may be idle.
    pub(crate) fn with_idle(&self, mut target: Target) -> Target {
        let is_given = self.given_names().iter().any(|name| name == target.name());
        let default = if is_given {
            Idle::Never
        } else {
            Idle::After(DEFAULT_IDLE)
        };
        let idle = target.settings.idle.unwrap_or(default);
        target.settings.idle = Some(if target.autostarts() {
            Idle::Never
        } else {
            idle
        });
        target
    }

    /// Of the targets that `serve` was given, each once. It reads nothing.
    pub fn given_names(&self) -> Vec<String> {
        let models = self.given.iter().map(|(_, target)| target.name());
        let mut names: Vec<String> = Vec::new();
        for name in models.chain(self.given_vms.iter().map(String::as_str)) {
            if !names.iter().any(|other| other.eq_ignore_ascii_case(name)) {
                names.push(name.into());
            }
        }
        names
    }

    /// The targets that `serve` was given. It reads the records of named VMs.
    pub fn given(&self) -> Vec<Target> {
        let find = |name: &String| self.find(name).ok().flatten();
        self.given_names().iter().filter_map(find).collect()
    }

    fn named_vms(&self) -> impl Iterator<Item = Target> {
        let records = Registry::new(&self.roster.home)
            .list()
            .into_iter()
            .flatten();
        records.map(|record| self.with_idle(record.target()))
    }

    /// All that may be started. It reads the store.
    pub fn targets(&self) -> Vec<Target> {
        let stored = self.roster.home.store.list().into_iter();
        let mut targets = self.given();
        for target in self
            .named_vms()
            .chain(stored.map(|model| self.of_model(model)))
        {
            if !targets
                .iter()
                .any(|other| other.name().eq_ignore_ascii_case(target.name()))
            {
                targets.push(target);
            }
        }
        targets
    }

    fn of_model(&self, model: Model) -> Target {
        self.with_idle(Target::new(model, self.settings.clone()))
    }

    /// One of the models that `serve` was given. It reads nothing.
    pub fn find_given(&self, name: &str) -> Option<Target> {
        let is_it = |(word, target): &&(String, Target)| {
            word == name || target.name().eq_ignore_ascii_case(name)
        };
        let (_, target) = self.given.iter().find(is_it)?;
        Some(self.with_idle(target.clone()))
    }

    /// `name` may come from the network: it reads the store, but never opens a path or starts a
    /// download.
    pub fn find(&self, name: &str) -> Result<Option<Target>, Error> {
        if let Some(target) = self.find_given(name) {
            return Ok(Some(target));
        }
        if let Some(target) = self.roster.home.named(name)? {
            return Ok(Some(self.with_idle(target)));
        }
        let stored = self.roster.home.store.get(name)?;
        Ok(stored.map(|model| {
            self.find_given(&model.name)
                .unwrap_or_else(|| self.of_model(model))
        }))
    }

    /// A place in the queue of the target's VM. If there is none, one is started, and others may
    /// be suspended to make room for it. The start goes on whether or not anyone waits for it.
    pub fn lease(&self, target: &Target) -> Result<QueuedRequest, Refusal> {
        self.roster.lease(target, StartReason::Request)
    }

    /// Starts the targets that it was given. They must fit together, so none is stopped for another.
    pub fn start_given(&self) -> Vec<(Target, Result<QueuedRequest, Refusal>)> {
        self.start(self.given())
    }

    /// Likewise the named VMs that come up with the gateway.
    pub fn autostart(&self) -> Vec<(Target, Result<QueuedRequest, Refusal>)> {
        let is_public = self.roster.public.get().is_some();
        self.start(
            self.named_vms()
                .filter(|target| is_public && target.autostarts()),
        )
    }

    fn start(
        &self,
        targets: impl IntoIterator<Item = Target>,
    ) -> Vec<(Target, Result<QueuedRequest, Refusal>)> {
        let start = |target| {
            let lease = self.roster.lease(&target, StartReason::Startup);
            (target, lease)
        };
        targets.into_iter().map(start).collect()
    }

    /// What `ps` calls it. It reads the store.
    fn proper_name(&self, name: &str) -> String {
        let target = self.find(name).ok().flatten();
        target.as_ref().map_or(name, Target::name).into()
    }

    /// The VMs of that name, running or not, the latest last. It reads the store.
    pub fn vms(&self, name: &str) -> Vec<Arc<Vm>> {
        let (name, mut vms) = (self.proper_name(name), self.roster.all());
        vms.retain(|vm| vm.target.name() == name);
        vms
    }

    /// Stops a VM, or forgets the state of a suspended one. False if there was neither.
    pub fn stop(&self, name: &str) -> Result<bool, Error> {
        let mut vms = self.vms(name);
        vms.retain(|vm| vm.status().is_some());
        // The latest first, or it would take the memory that an earlier one gives up.
        vms.iter().rev().for_each(|vm| vm.stop());
        let suspended = self.roster.suspended(&self.proper_name(name));
        let freed = suspended.map_or(Ok(0), |path| files::remove(&path))?;
        Ok(freed > 0 || !vms.is_empty())
    }

    pub fn statuses(&self) -> Vec<Status> {
        let vms = self.roster.all();
        // One that died under its last requests says nothing of its successor.
        let is_replaced = |vm: &Arc<Vm>| {
            let succeeds = |it: &Arc<Vm>| it.target.name() == vm.target.name() && !it.has_ended();
            vm.has_ended() && vm.demand().retired.is_some() && vms.iter().any(succeeds)
        };
        let current = vms.iter().filter(|vm| !is_replaced(vm));
        let mut statuses: Vec<_> = current.filter_map(|vm| vm.status()).collect();
        let shelf = self.roster.public.get().and(self.roster.shelf());
        for manifest in shelf.iter().flat_map(|shelf| shelf.all_suspended()) {
            if !statuses
                .iter()
                .any(|status| status.name == manifest.target && status.state != "failed")
            {
                statuses.extend(Status::suspended(manifest));
            }
        }
        statuses.sort_by(|a, b| a.name.cmp(&b.name));
        statuses
    }

    /// The sign that the host is short of memory, if it is.
    pub fn pressure(&self) -> Option<String> {
        self.roster.pressure().map(|sign| sign.to_string())
    }

    /// Blocks until all their processes are gone. No VM starts after it.
    pub fn stop_all(&self) {
        self.roster.close();
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.stop_all();
    }
}
