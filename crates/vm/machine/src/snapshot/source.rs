//! The snapshots that a VM may start from.

use std::path::PathBuf;

use super::{Snapshot, SnapshotCache};
use crate::named::Registry;
use crate::roster::{Roster, StartReason};
use crate::{Error, Vm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// Nothing else will do.
    Asked,
    Suspended,
    /// What a named VM was restored to, or cloned from.
    Base,
    Ready,
}

#[derive(Debug)]
pub struct Source {
    kind: Kind,
    path: PathBuf,
}

impl Source {
    /// The best first.
    pub fn all(roster: &Roster, vm: &Vm, ready: Option<PathBuf>) -> Vec<Self> {
        if let Some(path) = vm.origin.snapshot.clone() {
            return vec![Self {
                kind: Kind::Asked,
                path,
            }];
        }
        let record = vm.target.record.as_ref();
        let base = record.map(|record| Registry::new(&roster.home).base(&record.name));
        let own = [
            (Kind::Suspended, roster.suspended(vm.target.name())),
            (Kind::Base, base),
        ];
        // Those belong to the VM that this one is to replace.
        let own = own
            .into_iter()
            .filter(|_| vm.origin.reason != StartReason::Switch);
        let present = |(kind, path): (Kind, Option<PathBuf>)| {
            path.filter(|path| path.exists())
                .map(|path| Self { kind, path })
        };
        own.chain([(Kind::Ready, ready)])
            .filter_map(present)
            .collect()
    }

    pub fn open(&self) -> Result<Snapshot, Error> {
        Ok(Snapshot::open(&self.path)?)
    }

    pub fn served(&self, vm: &Vm) {
        vm.note(&format!("Resumed from {}", self.path.display()));
        if self.kind == Kind::Ready {
            SnapshotCache::touch(&self.path);
        }
    }

    /// Returns if the next source may be tried.
    pub fn failed(&self, vm: &Vm, error: Error) -> Result<(), Error> {
        if self.kind == Kind::Asked || !matches!(error, Error::Snapshot(_)) {
            return Err(error);
        }
        vm.warn(format_args!("{error}; it starts without that"));
        // What is whole and fits may have met a passing fault of the host's.
        let may_yet_serve = matches!(error, Error::Snapshot(super::Error::Refused { .. }));
        if self.kind != Kind::Base && !may_yet_serve {
            drop(files::remove(&self.path));
        }
        Ok(())
    }
}
