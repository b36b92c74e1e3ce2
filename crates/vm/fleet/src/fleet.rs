//! The fleet itself: it makes, lists and stops VMs.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use home::{Config, Home, Registry, Settings, Target};
use parking_lot::Mutex;
use plan::Pressure;
use scheduler::Scheduler;
use vmm::{OnFailure, Source};

use crate::instances::Instances;
use crate::latest_gpu::LatestGpu;
use crate::model_sizes::ModelSizeCache;
use crate::prompt_caches::PromptCaches;
use crate::table::VmTable;
use crate::vm::{AfterDrain, Failure, StartReason};
use crate::{
    Catalog, CloneOptions, Error, HostLauncher, Launcher, Phase, SnapshotCache, Status, Vm,
};

#[derive(Debug)]
pub struct Fleet {
    pub catalog: Catalog,
    pub config: Config,
    /// Whether this is the fleet of the home's gateway. No other suspends VMs, or resumes those that are.
    pub(crate) is_public: bool,
    pub(crate) launcher: Arc<dyn Launcher>,
    pub(crate) scheduler: Scheduler,
    pub(crate) prompts: PromptCaches,
    pub(crate) model_sizes: ModelSizeCache,
    pub(crate) gpu: LatestGpu,
    /// The targets under whose VMs a file has changed. They start again only with that file back, or after `stop`.
    pub(crate) changed_files: Mutex<HashMap<String, vmm::ChangedFile>>,
    /// The files of the models whose VMs have not survived being saved or resumed.
    pub(crate) without_boot_snapshots: Mutex<HashSet<PathBuf>>,
    pub(crate) table: Mutex<VmTable>,
    /// Held by the VM that is finding its memory. It is fair, so a busy model cannot keep another out.
    pub(crate) memory_queue: tokio::sync::Mutex<()>,
}

impl Fleet {
    /// The fleet of any command but `serve`. Its devices take turns with the gateway's, if that runs.
    pub fn private(home: Home, mut config: Config) -> Arc<Self> {
        // That limit is for the gateway's clients. A command knows how many requests it makes.
        config.max_queue = u16::MAX;
        let scheduler = Scheduler::new(config.reserve_cores, None).deferring_to(&home.dir);
        let catalog = Catalog::new(home, Settings::default());
        Arc::new(Self::new(
            catalog,
            config,
            scheduler,
            Arc::new(HostLauncher),
        ))
    }

    pub(crate) fn new(
        catalog: Catalog,
        config: Config,
        scheduler: Scheduler,
        launcher: Arc<dyn Launcher>,
    ) -> Self {
        Self {
            prompts: PromptCaches::new(SnapshotCache::new(&catalog.home), config.snapshot_budget),
            model_sizes: ModelSizeCache::default(),
            gpu: LatestGpu::default(),
            catalog,
            config,
            is_public: false,
            launcher,
            scheduler,
            changed_files: Mutex::default(),
            without_boot_snapshots: Mutex::default(),
            table: Mutex::default(),
            memory_queue: tokio::sync::Mutex::default(),
        }
    }

    pub fn home(&self) -> &Home {
        &self.catalog.home
    }

    /// A VM that has not been started.
    pub(crate) fn create(
        &self,
        target: &Target,
        reason: StartReason,
        after: Option<Failure>,
    ) -> Arc<Vm> {
        let log = vmm::Log::new(target.name());
        let instance = Instances::new(|| self.launcher.create(self.home(), target, log.clone()));
        Vm::new(target.clone(), instance, reason, after)
    }

    pub(crate) fn vms(&self) -> Vec<Arc<Vm>> {
        self.table.lock().vms.clone()
    }

    /// The VMs of that id, running or not, the latest last.
    pub(crate) fn vms_of(&self, id: &str) -> Vec<Arc<Vm>> {
        self.vms()
            .into_iter()
            .filter(|vm| vm.target.id() == id)
            .collect()
    }

    /// The id that a user's `name` stands for. It blocks.
    fn id_of(&self, name: &str) -> String {
        let target = self
            .catalog
            .resolve(name)
            .ok()
            .flatten()
            .and_then(|it| it.target());
        target.map_or(name.into(), |target| target.id())
    }

    /// The latest VM of that name, running or not. It blocks.
    pub fn latest(&self, name: &str) -> Option<Arc<Vm>> {
        self.vms_of(&self.id_of(name)).pop()
    }

    /// Whether the VM of that name has crashed, and is not back yet. It blocks.
    pub fn is_restarting(&self, name: &str) -> bool {
        self.latest(name).is_some_and(|vm| vm.is_restarting())
    }

    /// Stops a VM, or forgets the state of a suspended one, and drops its cached prompts. False if there
    /// was nothing of it. It blocks.
    pub fn stop(&self, name: &str) -> Result<bool, Error> {
        let id = self.id_of(name);
        let mut vms = self.vms_of(&id);
        vms.retain(|vm| vm.status().phase != Phase::Stopped);
        // The latest first, or it would take the memory that an earlier one gives up.
        vms.iter().rev().for_each(|vm| vm.stop());
        let freed = self
            .suspended_path(&id)
            .map_or(Ok(0), |path| files::remove(&path))?;
        let had_changed = self.changed_files.lock().remove(&id).is_some();
        Ok(freed + self.prompts.clear(&id)? > 0 || had_changed || !vms.is_empty())
    }

    /// The rows of `ps`. It blocks.
    pub fn statuses(&self) -> Vec<Status> {
        let vms = self.vms();
        // A VM that died under its last requests says nothing of its successor.
        let is_replaced = |vm: &Arc<Vm>| {
            let succeeds = |it: &Arc<Vm>| it.target.id() == vm.target.id() && !it.has_ended();
            vm.has_ended() && vm.demand().draining.is_some() && vms.iter().any(succeeds)
        };
        let current = vms
            .iter()
            .filter(|vm| !is_replaced(vm))
            .map(|vm| vm.status());
        let mut rows: Vec<_> = current.filter(|row| row.phase != Phase::Stopped).collect();
        let cache = self.snapshot_cache().filter(|_| self.is_public);
        for manifest in cache.iter().flat_map(SnapshotCache::all_suspended) {
            if !rows
                .iter()
                .any(|row| row.name == manifest.target && row.phase != Phase::Failed)
            {
                rows.extend(Status::suspended(manifest));
            }
        }
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        rows
    }

    /// The sign that the host is short of memory, if it is. Only the public fleet looks.
    pub fn pressure(&self) -> Option<Pressure> {
        let look = || Pressure::here(self.config.pressure_file.as_deref());
        self.is_public.then(look).flatten()
    }

    /// `None` if there are no automatic snapshots.
    pub(crate) fn snapshot_cache(&self) -> Option<SnapshotCache> {
        (self.config.snapshot_budget > 0).then(|| SnapshotCache::new(self.home()))
    }

    /// Where a VM is kept while it is suspended, if this fleet suspends VMs.
    pub(crate) fn suspended_path(&self, id: &str) -> Option<PathBuf> {
        Some(
            self.snapshot_cache()
                .filter(|_| self.is_public)?
                .suspended(id),
        )
    }

    /// The snapshots of its own that a VM may resume from, the best first.
    pub(crate) fn snapshots_for(&self, target: &Target, reason: &StartReason) -> Vec<Source> {
        let source = |on_failure| move |path| Source { path, on_failure };
        // The suspended state and the base belong to the VM that this one is to replace.
        if let StartReason::Replacement(asked) = reason {
            return Vec::from_iter(asked.clone().map(source(OnFailure::Fail)));
        }
        let suspended = self
            .suspended_path(&target.id())
            .map(source(OnFailure::Discard));
        let base = (target.record.as_ref()).map(|it| Registry::new(self.home()).base(&it.name));
        suspended
            .into_iter()
            .chain(base.map(source(OnFailure::Skip)))
            .collect()
    }

    /// The options of a clone, and the defaults for any other VM.
    pub(crate) fn clone_options(&self, id: &str) -> CloneOptions {
        self.catalog
            .clone_entry(id)
            .map(|(_, options)| options)
            .unwrap_or_default()
    }

    /// Waits for a VM of that id that is being suspended, as it leaves a snapshot behind.
    pub(crate) async fn wait_for_suspension(&self, id: &str) {
        for vm in self.vms_of(id) {
            if vm.is_drained() == Some(AfterDrain::Suspend) {
                vm.ended().await;
            }
        }
    }

    /// Forgets the ended VMs whose record has been removed. No successor would ever replace them.
    pub(crate) fn forget_removed(&self) {
        let registry = Registry::new(self.home());
        let is_removed =
            |target: &Target| target.record.is_some() && !registry.exists(target.name());
        self.table
            .lock()
            .vms
            .retain(|vm| !(vm.has_ended() && is_removed(&vm.target)));
    }

    /// Stops every VM, and blocks until their processes are gone. No VM starts after this.
    pub fn shut_down(&self) {
        let was_closed = std::mem::replace(&mut self.table.lock().is_closed, true);
        self.vms().iter().for_each(|vm| vm.stop());
        if self.is_public && !was_closed {
            Scheduler::remove_socket(&self.home().dir);
        }
    }
}
