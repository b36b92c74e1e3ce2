//! The changes that can be made to a named VM. The gateway makes them if it is running, since it
//! may be serving that VM; otherwise the command does, with a fleet that is empty.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use home::{DriverKind, Home, Record, Registry, Target, pins};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use vmm::snapshot::{self, Conditions, Draft, Manifest, Snapshot};
use vmm::{SaveOptions, Saved};

use crate::request::QueuedRequest;
use crate::vm::{AfterDrain, StartReason};
use crate::{Error, Fleet, SnapshotCache, tags};

/// The start of the tag under which a restore keeps the record that it replaces.
const KEPT_TAG: &str = "before-restore";

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "lowercase")]
pub enum VmCommand {
    Create {
        record: Box<Record>,
        /// A snapshot that has been checked to fit the record, to start from.
        state: Option<PathBuf>,
    },
    /// Replaces the record. This one still has the revision that it was read with.
    Set {
        record: Box<Record>,
        state: Option<PathBuf>,
    },
    Snapshot {
        tag: String,
    },
    Restore {
        tag: String,
        #[serde(default)]
        cold: bool,
    },
    /// Goes back to the record before the latest change.
    Undo,
    Clone {
        tag: Option<String>,
        to: String,
        #[serde(default)]
        cold: bool,
    },
    Remove {
        tag: Option<String>,
    },
}

impl VmCommand {
    pub fn names_host_paths(&self) -> bool {
        matches!(self, Self::Create { .. } | Self::Set { .. })
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// Whether a guest's memory was saved, or will be started from.
    pub state: bool,
    /// Whether a macOS guest's disk was cloned, or will be started from.
    #[serde(default)]
    pub disk: bool,
    /// Whether the VM was running.
    pub running: bool,
    /// The size of the snapshot that was made, or of what was removed.
    pub bytes: u64,
    /// The snapshot that has the record which a restore has replaced.
    #[serde(default)]
    pub kept: Option<String>,
}

impl Fleet {
    /// Changes the named VM `name`. It blocks, so it is for one of the runtime's blocking threads.
    pub fn execute(self: &Arc<Self>, name: &str, command: VmCommand) -> Result<Outcome, Error> {
        let registry = Registry::new(self.home());
        let _lock = match command {
            VmCommand::Create { .. } => self.claim(name)?,
            _ if !registry.exists(name) => return Err(home::Error::UnknownVm(name.into()).into()),
            _ => registry.lock(name)?,
        };
        let record = match registry.get(name) {
            Err(error @ home::Error::Files(files::Error::Newer { .. })) => return Err(error.into()),
            record => record.ok().flatten(),
        };
        let vm = NamedVm {
            fleet: self,
            home: self.home(),
            registry,
            name: record.as_ref().map_or(name, |record| &record.name),
            record: record.as_ref(),
            keeps_prompts: matches!(command, VmCommand::Set { .. } | VmCommand::Undo),
        };
        let freed = |bytes| Outcome {
            bytes,
            ..Outcome::default()
        };
        let outcome = match command {
            VmCommand::Create { record, state } => vm.create(*record, state.as_deref())?,
            VmCommand::Set { record, state } => vm.set(*record, state.as_deref())?,
            VmCommand::Snapshot { tag } => vm.snapshot(&tag)?,
            VmCommand::Restore { tag, cold } => vm.restore(&tag, cold)?,
            VmCommand::Undo => vm.undo()?,
            VmCommand::Clone { tag, to, cold } => vm.copy(tag.as_deref(), &to, cold)?,
            VmCommand::Remove { tag: Some(tag) } => {
                freed(files::remove(&tags::path(vm.home, vm.name, &tag)?)?)
            }
            VmCommand::Remove { tag: None } => freed(vm.remove()?),
        };
        // What this leaves, the next start or `prune` finds.
        drop(tags::sweep_disks(vm.home));
        Ok(outcome)
    }

    /// Takes `name` for a new VM.
    fn claim(&self, name: &str) -> Result<files::Lock, home::Error> {
        match self.catalog.resolve_own(name) {
            Some(_) => Err(home::Error::NameTaken {
                name: name.into(),
                kind: "model",
            }),
            None => Registry::new(self.home()).claim(name),
        }
    }
}

/// A named VM whose lock we hold.
#[derive(Clone, Copy)]
struct NamedVm<'a> {
    fleet: &'a Arc<Fleet>,
    home: &'a Home,
    registry: Registry<'a>,
    name: &'a str,
    /// `None` if the VM is new, or its record damaged.
    record: Option<&'a Record>,
    /// Whether the cached prompts outlast the change. A rollback leaves nothing of what came after.
    keeps_prompts: bool,
}

/// A VM as it is now.
struct Current {
    /// The record. That of a running macOS guest names a new clone of its disk.
    record: Record,
    /// The file with its memory, if it is a running or suspended Linux guest.
    state: Option<PathBuf>,
    is_running: bool,
    /// Keeps a new file or disk until it has been linked or recorded.
    _saved: Option<Saved>,
}

impl NamedVm<'_> {
    fn create(self, record: Record, base: Option<&Path>) -> Result<Outcome, Error> {
        self.replace(
            Record {
                name: self.name.into(),
                ..record
            },
            base,
            false,
        )
    }

    fn set(self, mut record: Record, state: Option<&Path>) -> Result<Outcome, Error> {
        let old = self.registry.require(self.name)?;
        if (record.revision, &record.name) != (old.revision, &old.name) {
            return Err(Error::Changed(old.name));
        }
        let source = |it: &Record| (it.settings.driver, it.settings.image.clone());
        record.disk = record
            .disk
            .take()
            .filter(|_| source(&record) == source(&old));
        match state {
            Some(_) => self.replace(record, state, self.is_serving()),
            None => self.change(record, &old),
        }
    }

    /// Replaces the `old` record, and keeps the state that the VM starts from if that still fits.
    fn change(self, record: Record, old: &Record) -> Result<Outcome, Error> {
        // The state that the VM was restored to still serves, unless the guest is now another.
        let base = self.registry.base(self.name);
        let now = Conditions::of(self.home, &record.clone().into())?;
        let fits = Snapshot::open(&base).and_then(|it| it.check(&now).and_then(|()| it.verify()));
        let computing = |Record { settings: it, .. }: &Record| {
            (it.device, it.kernels, it.parallel, it.most_capacity)
        };
        if fits.is_ok() && computing(&record) == computing(old) {
            // Only a start shows whether that state still fits the hardware.
            match self.replace(record.clone(), Some(&base), self.is_serving()) {
                Err(Error::NotReplaced { .. }) => {}
                outcome => return outcome,
            }
        }
        self.replace(record, None, self.is_serving())
    }

    fn snapshot(self, tag: &str) -> Result<Outcome, Error> {
        let path = self.registry.snapshot(self.name, tag)?;
        if path.exists() {
            return Err(Error::TagExists {
                name: self.name.into(),
                tag: tag.into(),
            });
        }
        let folder = self.registry.snapshots_folder(self.name);
        let now = self.current(&folder)?;
        let (state, disk) = (now.state.is_some(), now.record.disk.is_some());
        match &now.state {
            Some(file) => snapshot::link(file, &path)?,
            None => self.save_record(&now.record, &path)?,
        }
        Ok(Outcome {
            state,
            disk,
            running: now.is_running,
            bytes: files::size(&path)?,
            kept: None,
        })
    }

    /// Writes a snapshot that is the record alone.
    fn save_record(self, record: &Record, path: &Path) -> Result<(), Error> {
        let draft = Draft::new(&self.registry.snapshots_folder(self.name), u64::MAX)?;
        let file = draft.finish(Manifest::new(&record.clone().into(), None))?;
        Ok(snapshot::link(file.path(), path)?)
    }

    fn restore(self, tag: &str, cold: bool) -> Result<Outcome, Error> {
        let (mut record, base) = self.open_tag(tag, cold)?;
        record.name = self.name.into();
        // These say how the VM is served, and not what it is.
        if let Some(now) = self.record {
            (record.autostart, record.fallback) = (now.autostart, now.fallback.clone());
        }
        let restore = |record| self.replace(record, base.as_deref(), self.is_serving());
        let Some(now) = self.record.filter(|now| !now.pins_the_same(&record)) else {
            return restore(record);
        };
        let (kept, outcome) = match tags::with_record(self.home, now)? {
            Some(tag) => (tag, restore(record)?),
            None => {
                let (tag, path) = tags::next_free(self.home, self.name, KEPT_TAG)?;
                self.save_record(now, &path)?;
                (
                    tag,
                    restore(record).inspect_err(|_| drop(files::remove(&path)))?,
                )
            }
        };
        Ok(Outcome {
            kept: Some(kept),
            ..outcome
        })
    }

    fn undo(self) -> Result<Outcome, Error> {
        let now = self.registry.require(self.name)?;
        let record = now
            .previous
            .clone()
            .ok_or_else(|| Error::NothingToUndo(self.name.into()))?;
        let record = record.relocate(self.home);
        pins::verify(self.home, &record.clone().into())?;
        self.change(record, &now)
    }

    fn copy(self, tag: Option<&str>, to: &str, cold: bool) -> Result<Outcome, Error> {
        let tagged = tag.map(|tag| self.open_tag(tag, cold)).transpose()?;
        let _lock = self.fleet.claim(to)?;
        let new = NamedVm {
            name: to,
            record: None,
            ..self
        };
        let create = |record, base: Option<PathBuf>| {
            new.create(
                Record {
                    autostart: false,
                    ..record
                },
                base.as_deref(),
            )
        };
        match tagged {
            Some((record, base)) => create(record, base),
            None if cold => create(self.registry.require(self.name)?.without_disk(), None),
            None => {
                let now = self.current(&self.registry.folder(to))?;
                let base = Some(self.registry.base(self.name)).filter(|base| base.exists());
                create(now.record.clone(), now.state.clone().or(base))
            }
        }
    }

    /// Removes the VM, and returns the bytes freed. The requests that it has are still answered.
    fn remove(self) -> Result<u64, Error> {
        let bytes = self.registry.remove(self.name)?;
        self.drain_before(u64::MAX, "it has been removed")?;
        self.fleet.forget_removed();
        Ok(bytes)
    }

    /// A snapshot's record, and its path if there is a state to start from. Both have been checked.
    fn open_tag(self, tag: &str, cold: bool) -> Result<(Record, Option<PathBuf>), Error> {
        let (record, snapshot) = tags::open(self.home, self.name, tag)?;
        pins::verify(self.home, &record.clone().into())?;
        let drift = Vec::from_iter(record.engine_drift(self.home)?);
        if cold {
            return Ok((record.without_disk(), None));
        }
        let now = Conditions::of(self.home, &record.clone().into())?;
        // A state knows what it was really saved with, even if that was not what the VM had pinned.
        let has_state = snapshot.manifest.state.is_some();
        let checked = match snapshot.check(&now) {
            Ok(()) if has_state => snapshot.verify(),
            checked => snapshot.check_none(drift).and(checked),
        };
        checked.map_err(Error::UnusableState)?;
        Ok((record, has_state.then_some(snapshot.path)))
    }

    /// The VM as it is now. A running guest is saved, and a new file goes in `folder`.
    fn current(self, folder: &Path) -> Result<Current, Error> {
        let (mut record, serving) = (self.registry.require(self.name)?, self.serving());
        let saved = serving
            .as_ref()
            .map_or(Ok(None), |it| self.save(it, folder))?;
        let mut state = None;
        match &saved {
            Some(Saved::Memory(file)) => state = Some(file.path().into()),
            Some(Saved::Disk(claim)) => record.disk = Some(claim.name.clone()),
            None if serving.is_some() => {}
            None => {
                Handle::current().block_on(self.fleet.wait_for_suspension(self.name));
                let is_current = |it: Snapshot| {
                    let saved = it.manifest.record.as_ref();
                    saved.is_some_and(|it| it.revision == record.revision) && it.verify().is_ok()
                };
                state = Some(self.suspended())
                    .filter(|path| Snapshot::open(path).is_ok_and(is_current));
            }
        }
        Ok(Current {
            record,
            state,
            is_running: serving.is_some(),
            _saved: saved,
        })
    }

    /// Lets a running VM's requests finish, and holds new ones back until its guest has been saved.
    /// `None` if its driver has no guest.
    fn save(self, serving: &QueuedRequest, folder: &Path) -> Result<Option<Saved>, Error> {
        let vm = serving.vm();
        let has_guest = matches!(
            vm.target.settings.driver,
            DriverKind::Qemu | DriverKind::Lume
        );
        if !has_guest {
            return Ok(None);
        }
        let _paused = vm.serving().admission.pause();
        match vm.instance.save(SaveOptions {
            folder: folder.into(),
            limit: u64::MAX,
            resumes: true,
            contents: vm.contents(),
        }) {
            Err(vmm::Error::Stopped) => Err(Error::EndedUnsaved(self.name.into())),
            saved => Ok(Some(saved?)),
        }
    }

    fn is_serving(self) -> bool {
        self.serving().is_some()
    }

    /// A place in the VM's queue, if the VM serves, or is starting and then does. None is started.
    fn serving(self) -> Option<QueuedRequest> {
        let vm = self.fleet.table.lock().current(self.name, None)?;
        let queued = QueuedRequest::new(&vm, None, u16::MAX)?.ok()?;
        Handle::current().block_on(vm.ready()).ok().map(|()| queued)
    }

    /// Makes `record` the VM's. If the VM is `running`, its successor must first have started.
    fn replace(self, record: Record, base: Option<&Path>, running: bool) -> Result<Outcome, Error> {
        let record = record.next_revision(self.record);
        if running {
            let reason = StartReason::Replacement(base.map(Into::into));
            let vm = self
                .fleet
                .create(&Target::from(record.clone()), reason, None);
            let _queued = QueuedRequest::new(&vm, None, 0);
            self.fleet.start(&mut self.fleet.table.lock(), &vm);
            let ready = Handle::current().block_on(vm.ready());
            let ready = ready.map_err(|refusal| Error::NotReplaced {
                name: self.name.into(),
                cause: refusal.to_string(),
            });
            if let Err(error) = ready.and_then(|()| self.write(&record, base)) {
                vm.stop();
                self.fleet
                    .table
                    .lock()
                    .vms
                    .retain(|other| !Arc::ptr_eq(other, &vm));
                return Err(error);
            }
            vm.is_candidate.store(false, Ordering::SeqCst);
            self.drain_before(record.revision, "another has taken its place")?;
        } else {
            self.write(&record, base)?;
            self.drain_before(record.revision, "its record has changed")?;
        }
        Ok(Outcome {
            state: base.is_some(),
            disk: record.disk.is_some(),
            running,
            ..Outcome::default()
        })
    }

    /// What needs disk space comes first, so that a failure has changed nothing. A kill in between leaves
    /// the old record with a base that may not fit it, and is then passed over.
    fn write(self, record: &Record, base: Option<&Path>) -> Result<(), Error> {
        let _files = Target::from(record.clone()).lock_files()?;
        let staged = self.registry.stage(record)?;
        let path = self.registry.base(self.name);
        match base {
            Some(base) => snapshot::link(base, &path)?,
            None => drop(files::remove(&path)?),
        }
        // Before the record, or a kill could leave the suspended state to outrank what the VM was restored to.
        files::remove(&self.suspended())?;
        Ok(staged.commit()?)
    }

    /// Ends all that is left of the VM from before `revision`, once it has answered its requests.
    fn drain_before(self, revision: u64, why: &str) -> Result<(), Error> {
        for vm in self.fleet.vms_of(self.name) {
            if vm.target.revision() < Some(revision) {
                if !self.keeps_prompts {
                    vm.detach_prompts();
                }
                vm.drain(AfterDrain::Stop, why);
                if vm.is_drained().is_some() {
                    // It first hands on the prompts in its slots.
                    Handle::current().block_on(vm.ended());
                    vm.stop();
                }
            }
        }
        files::remove(&self.suspended())?;
        if !self.keeps_prompts {
            self.fleet.prompts.clear(self.name)?;
        }
        Ok(())
    }

    fn suspended(self) -> PathBuf {
        SnapshotCache::new(self.home).suspended(self.name)
    }
}
