//! The changes that can be made to a named VM. The gateway makes them if it is running, since it
//! may be serving that VM; otherwise the command does, with a fleet that is empty.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::runtime::Handle;

use super::{Error as Named, Record, Registry};
use crate::drivers::lume::{self, Claim};
use crate::roster::Roster;
use crate::snapshot::{self, Conditions, Draft, Manifest, Snapshot, SnapshotCache};
use crate::vm::AfterDrain;
use crate::{Error, Fleet, Home, QueuedRequest};

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "lowercase")]
pub enum VmCommand {
    Create {
        record: Box<Record>,
    },
    /// The record still has the revision that it was read with.
    Set {
        record: Box<Record>,
    },
    Snapshot {
        tag: String,
    },
    Restore {
        tag: String,
        #[serde(default)]
        cold: bool,
    },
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
    /// A guest's memory was saved, or will be started from.
    pub state: bool,
    /// A macOS guest's disk was cloned, or will be started from.
    #[serde(default)]
    pub disk: bool,
    /// The VM was running.
    pub running: bool,
    /// Of the snapshot that was made, or of what was removed.
    pub bytes: u64,
}

impl Fleet {
    /// Blocks, so it is for one of the runtime's blocking threads.
    pub fn execute(&self, name: &str, order: VmCommand) -> Result<Outcome, Error> {
        let registry = Registry::new(&self.roster.home);
        let new = match &order {
            VmCommand::Create { .. } => Some(name),
            VmCommand::Clone { to, .. } => Some(to.as_str()),
            _ => None,
        };
        if let Some(taken) = new.filter(|new| self.find_given(new).is_some()) {
            return Err(Named::IsModel(taken.into()).into());
        }
        let _lock = match order {
            VmCommand::Create { .. } => registry.claim(name)?,
            _ if !registry.exists(name) => return Err(Named::Unknown(name.into()).into()),
            _ => registry.lock(name)?,
        };
        let record = match registry.get(name) {
            Err(error @ Named::Newer { .. }) => return Err(error.into()),
            record => record,
        };
        let known = record.as_ref().ok().and_then(Option::as_ref);
        let vm = Subject {
            fleet: self,
            roster: &self.roster,
            home: &self.roster.home,
            registry,
            name: known.map_or(name, |record| &record.name),
            record: known,
        };
        let outcome = match order {
            VmCommand::Create { record } => vm.create(*record, None),
            VmCommand::Set { record } => vm.set(*record),
            VmCommand::Snapshot { tag } => vm.snapshot(&tag),
            VmCommand::Restore { tag, cold } => vm.restore(&tag, cold),
            VmCommand::Clone { tag, to, cold } => vm.fork(tag.as_deref(), &to, cold),
            VmCommand::Remove { tag: Some(tag) } => Ok(Outcome {
                bytes: files::remove(&vm.tagged(&tag)?)?,
                ..Outcome::default()
            }),
            VmCommand::Remove { tag: None } => vm.remove(),
        }?;
        // What this leaves, the next start or `prune` finds.
        drop(lume::sweep(vm.home));
        Ok(outcome)
    }
}

/// A VM whose lock we hold.
#[derive(Clone, Copy)]
struct Subject<'a> {
    fleet: &'a Fleet,
    roster: &'a Arc<Roster>,
    home: &'a Home,
    registry: Registry<'a>,
    name: &'a str,
    /// `None` if it is new or damaged.
    record: Option<&'a Record>,
}

/// A file with a VM's present state.
enum Present {
    Taken(NamedTempFile),
    Suspended(PathBuf),
}

impl Present {
    fn path(&self) -> &Path {
        match self {
            Self::Taken(file) => file.path(),
            Self::Suspended(path) => path,
        }
    }
}

impl Subject<'_> {
    fn create(self, record: Record, base: Option<&Path>) -> Result<Outcome, Error> {
        let record = Record {
            name: self.name.into(),
            ..record.succeed(None)
        };
        self.commit(&record, base)?;
        Ok(Outcome {
            state: base.is_some(),
            disk: record.disk.is_some(),
            ..Outcome::default()
        })
    }

    fn set(self, mut record: Record) -> Result<Outcome, Error> {
        let old = self.registry.require(self.name)?;
        if (record.revision, &record.name) != (old.revision, &old.name) {
            return Err(Named::Changed(old.name).into());
        }
        let source = |it: &Record| (it.settings.driver, it.settings.image.clone());
        record.disk = record
            .disk
            .take()
            .filter(|_| source(&record) == source(&old));
        // What it was restored to still serves, unless the guest is now another.
        let base = self.registry.base(self.name);
        let now = Conditions::of(self.home, &record.clone().target())?;
        let fits = Snapshot::open(&base).and_then(|it| it.check(&now).and_then(|()| it.verify()));
        let computing = |it: &Record| (it.settings.device, it.settings.kernels);
        if fits.is_ok() && computing(&record) == computing(&old) {
            // Only a start shows whether it still fits the hardware.
            match self.switch(record.clone(), Some(&base)) {
                Err(Error::Named(Named::Stays { .. })) => {}
                outcome => return outcome,
            }
        }
        self.switch(record, None)
    }

    fn snapshot(self, tag: &str) -> Result<Outcome, Error> {
        let record = self.registry.require(self.name)?;
        let path = self.registry.snapshot(self.name, tag)?;
        if path.exists() {
            let (name, tag) = (self.name.into(), tag.into());
            return Err(Named::TagExists { name, tag }.into());
        }
        let (record, claim) = self.with_disk(record)?;
        let disk = record.disk.is_some();
        let folder = self.registry.snapshots_folder(self.name);
        let (present, running) = match claim {
            Some(_) => (None, true),
            None => self.present(&folder)?,
        };
        let state = present.is_some();
        let file = match present {
            Some(present) => present,
            None => {
                let manifest = Manifest::new(&record.target(), None);
                Present::Taken(Draft::new(&folder, u64::MAX)?.finish(manifest)?)
            }
        };
        snapshot::place(file.path(), &path)?;
        let bytes = files::size(&path)?;
        Ok(Outcome {
            state,
            disk,
            running,
            bytes,
        })
    }

    fn restore(self, tag: &str, cold: bool) -> Result<Outcome, Error> {
        let (mut record, base) = self.environment(tag, cold)?;
        record.name = self.name.into();
        // These say how it is served, and not what it is.
        if let Some(now) = self.record {
            (record.autostart, record.fallback) = (now.autostart, now.fallback.clone());
        }
        self.switch(record, base.as_deref())
    }

    fn fork(self, tag: Option<&str>, to: &str, cold: bool) -> Result<Outcome, Error> {
        let saved = tag.map(|tag| self.environment(tag, cold)).transpose()?;
        let _lock = self.registry.claim(to)?;
        let clone = Subject {
            name: to,
            record: None,
            ..self
        };
        let create = |record, base: Option<&Path>| {
            clone.create(
                Record {
                    autostart: false,
                    ..record
                },
                base,
            )
        };
        if let Some((record, base)) = saved {
            return create(record, base.as_deref());
        }
        let record = self.registry.require(self.name)?;
        if cold {
            return create(record.without_disk(), None);
        }
        let (record, claim) = self.with_disk(record)?;
        if claim.is_some() {
            return create(record, None);
        }
        let (present, _) = self.present(&self.registry.folder(to))?;
        let base = Some(self.registry.base(self.name)).filter(|base| base.exists());
        create(
            record,
            present.as_ref().map(Present::path).or(base.as_deref()),
        )
    }

    /// Requests that it has are still answered.
    fn remove(self) -> Result<Outcome, Error> {
        let bytes = self.registry.remove(self.name)?;
        self.retire(u64::MAX, "it has been removed")?;
        self.roster.forget_removed();
        Ok(Outcome {
            bytes,
            ..Outcome::default()
        })
    }

    fn tagged(self, tag: &str) -> Result<PathBuf, Error> {
        let path = Some(self.registry.snapshot(self.name, tag)?).filter(|path| path.exists());
        let (name, tag) = (self.name.into(), tag.into());
        Ok(path.ok_or(Named::UnknownTag { name, tag })?)
    }

    /// A snapshot's record, and its path if there is a state to start from. Both have been checked.
    fn environment(self, tag: &str, cold: bool) -> Result<(Record, Option<PathBuf>), Error> {
        let snapshot = Snapshot::open(&self.tagged(tag)?)?;
        let record = snapshot.manifest.record.clone();
        let record = record
            .ok_or_else(|| snapshot.damaged("it has no record"))?
            .relocate(self.home);
        let drift = record.drift(self.home)?;
        if cold {
            return Ok((record.without_disk(), None));
        }
        let now = Conditions::of(self.home, &record.clone().target())?;
        // A state knows what it was really saved with, even if that was not what the VM had pinned.
        let has_state = snapshot.manifest.state.is_some();
        let checked = match snapshot.check(&now) {
            Ok(()) if has_state => snapshot.verify(),
            checked => snapshot.unless(drift).and(checked),
        };
        checked.map_err(Named::State)?;
        Ok((record, has_state.then_some(snapshot.path)))
    }

    /// The state of a running or suspended VM, and whether it is running. A new file is in `folder`.
    fn present(self, folder: &Path) -> Result<(Option<Present>, bool), Error> {
        if let Some(lease) = self.serving() {
            let taken = snapshot::take(lease.vm(), folder).map_err(|error| match error {
                Error::Stopped => Error::Ended(format!(
                    "{} ended before it was saved; see `nearmetal logs`, and try again",
                    self.name
                )),
                error => error,
            })?;
            return Ok((taken.map(Present::Taken), true));
        }
        while self.roster.is_suspending(self.name) {
            std::thread::sleep(Duration::from_millis(10));
        }
        let path = SnapshotCache::new(self.home, 0).suspended(self.name);
        let is_current = |snapshot: Snapshot| {
            snapshot.manifest.record.as_ref() == self.record && snapshot.verify().is_ok()
        };
        let is_there = Snapshot::open(&path).is_ok_and(is_current);
        Ok((is_there.then_some(Present::Suspended(path)), false))
    }

    /// If it is a running macOS guest, its record names a new clone of its disk. The claim keeps
    /// that until the record has been written.
    fn with_disk(self, mut record: Record) -> Result<(Record, Option<Claim>), Error> {
        let copy = self.serving().map(|lease| lume::copy_disk(lease.vm()));
        let claim = copy.transpose()?.flatten();
        record.disk = claim.as_ref().map(|it| it.name.clone()).or(record.disk);
        Ok((record, claim))
    }

    /// A hold on the VM, if it serves, or is starting and then does.
    fn serving(self) -> Option<QueuedRequest> {
        let lease = self.roster.hold(self.name)?;
        Handle::current()
            .block_on(lease.vm().ready())
            .ok()
            .map(|()| lease)
    }

    /// Makes `record` the VM's. If that is serving, its successor must first have started.
    fn switch(self, record: Record, base: Option<&Path>) -> Result<Outcome, Error> {
        let record = record.succeed(self.record);
        let outcome = |running| Outcome {
            state: base.is_some(),
            disk: record.disk.is_some(),
            running,
            bytes: 0,
        };
        if self.serving().is_none() {
            self.commit(&record, base)?;
            return Ok(outcome(false));
        }
        let target = self.fleet.with_idle(record.clone().target());
        let trial = self.roster.try_out(target, base.map(Into::into))?;
        if let Err(refusal) = Handle::current().block_on(trial.vm().ready()) {
            let (name, cause) = (self.name.into(), refusal.to_string());
            return Err(Named::Stays { name, cause }.into());
        }
        self.write(&record, base)?;
        trial.adopt();
        self.retire(record.revision, "another has taken its place")?;
        Ok(outcome(true))
    }

    fn commit(self, record: &Record, base: Option<&Path>) -> Result<(), Error> {
        self.write(record, base)?;
        self.retire(record.revision, "its record has changed")
    }

    /// A kill in between leaves the old record with a base that may not fit it, and is then passed over.
    fn write(self, record: &Record, base: Option<&Path>) -> Result<(), Error> {
        // First, or a kill could leave it to outrank what the VM was restored to.
        files::remove(&SnapshotCache::new(self.home, 0).suspended(self.name))?;
        let path = self.registry.base(self.name);
        match base {
            Some(base) => snapshot::place(base, &path)?,
            None => drop(files::remove(&path)?),
        }
        self.registry.write(record)
    }

    /// Ends all that is left of the VM from before `revision`, once it has answered its requests.
    fn retire(self, revision: u64, why: &str) -> Result<(), Error> {
        for vm in self.roster.all() {
            if vm.target.name() == self.name && vm.target.revision() < Some(revision) {
                vm.retire(AfterDrain::Stop, why);
                if vm.unwanted().is_some() {
                    vm.stop();
                }
            }
        }
        files::remove(&SnapshotCache::new(self.home, 0).suspended(self.name))?;
        Ok(())
    }
}
