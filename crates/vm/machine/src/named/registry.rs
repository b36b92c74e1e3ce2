//! Where named VMs are kept. Readers take no lock, as each file is replaced whole.
//!
//! ```text
//! vms/NAME/vm.json                  the record; a folder without one is no VM
//! vms/NAME/base.snapshot            the state that it starts from, if any
//! vms/NAME/snapshots/TAG.snapshot
//! ```

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use files::{At, Freed, Lock};
use serde::{Deserialize, Serialize};

use super::record::VERSION;
use super::{Error, Record, check_name};
use crate::snapshot::{self, Snapshot};
use crate::{Home, RunDir, Target};

const RECORD: &str = "vm.json";
const SNAPSHOTS: &str = "snapshots";
const SUFFIX: &str = ".snapshot";

#[derive(Clone, Copy, Debug)]
pub struct Registry<'a>(&'a Home);

/// A row of `vm snapshots`.
#[derive(Debug, Default, Serialize)]
pub struct Listed {
    pub tag: String,
    pub bytes: u64,
    /// It has the guest's memory and the KV cache, and is not the record alone.
    pub state: bool,
    pub created: Option<String>,
    pub model: Option<String>,
    pub path: PathBuf,
    /// Why it cannot be opened.
    pub error: Option<String>,
}

impl Home {
    /// The named VM, if there is one. `name` may come from the network.
    pub fn named(&self, name: &str) -> Result<Option<Target>, crate::Error> {
        Ok(Registry::new(self).get(name)?.map(Record::target))
    }
}

impl<'a> Registry<'a> {
    pub fn new(home: &'a Home) -> Self {
        Self(home)
    }

    fn root(self) -> PathBuf {
        self.0.dir.join("vms")
    }

    /// Names match in any case.
    pub(super) fn folder(self, name: &str) -> PathBuf {
        self.root().join(name.to_ascii_lowercase())
    }

    pub(crate) fn base(self, name: &str) -> PathBuf {
        self.folder(name).join(format!("base{SUFFIX}"))
    }

    pub(super) fn snapshots_folder(self, name: &str) -> PathBuf {
        self.folder(name).join(SNAPSHOTS)
    }

    pub(super) fn snapshot(self, name: &str, tag: &str) -> Result<PathBuf, Error> {
        check_name(tag)?;
        Ok(self.snapshots_folder(name).join(format!("{tag}{SUFFIX}")))
    }

    /// Even if its record is damaged.
    pub fn exists(self, name: &str) -> bool {
        check_name(name).is_ok() && self.folder(name).join(RECORD).exists()
    }

    pub fn get(self, name: &str) -> Result<Option<Record>, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if check_name(name).is_err() {
            return Ok(None);
        }
        let path = self.folder(name).join(RECORD);
        let bytes = match fs::read(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            result => result.at("read", &path)?,
        };
        let damaged = |cause: &dyn ToString| Error::Damaged {
            path: path.clone(),
            cause: cause.to_string(),
        };
        let Versioned { version } = serde_json::from_slice(&bytes).map_err(|it| damaged(&it))?;
        if version > VERSION {
            return Err(Error::Newer { path, version });
        }
        let record: Record = serde_json::from_slice(&bytes).map_err(|it| damaged(&it))?;
        if !record.name.eq_ignore_ascii_case(name) {
            return Err(damaged(&"it has the name of another VM"));
        }
        Ok(Some(record.relocate(self.0)))
    }

    pub fn require(self, name: &str) -> Result<Record, Error> {
        self.get(name)?.ok_or_else(|| Error::Unknown(name.into()))
    }

    fn names(self) -> Vec<String> {
        let folders = files::children(&self.root())
            .unwrap_or_default()
            .into_iter();
        folders
            .filter_map(|folder| Some(folder.file_name()?.to_str()?.into()))
            .collect()
    }

    /// By name.
    pub fn list(self) -> Vec<Result<Record, Error>> {
        self.names()
            .iter()
            .filter_map(|name| self.get(name).transpose())
            .collect()
    }

    /// The oldest first.
    pub fn snapshots(self, name: &str) -> Result<Vec<Listed>, Error> {
        let row = |path: PathBuf| {
            let tag = path.file_name()?.to_str()?.strip_suffix(SUFFIX)?.to_owned();
            let (manifest, error) = match Snapshot::open(&path) {
                Ok(snapshot) => (Some(snapshot.manifest), None),
                Err(error) => (None, Some(error.to_string())),
            };
            Some(Listed {
                tag,
                bytes: files::size(&path).ok()?,
                state: manifest.as_ref().is_some_and(|it| it.state.is_some()),
                created: manifest.as_ref().map(|it| it.created.clone()),
                model: manifest.map(|it| it.model),
                path,
                error,
            })
        };
        let paths = files::children(&self.snapshots_folder(name))?;
        let mut rows: Vec<_> = paths.into_iter().filter_map(row).collect();
        rows.sort_by(|a, b| a.created.cmp(&b.created));
        Ok(rows)
    }

    /// Every record, each as `NAME` or `NAME@TAG`. A VM that cannot be read may need anything, and
    /// so is an error.
    pub fn environments(self) -> Result<Vec<(String, Record)>, Error> {
        let mut all = Vec::new();
        for record in self.list() {
            let record = record?;
            let name = record.name.clone();
            all.push((name.clone(), record));
            for Listed { tag, path, .. } in self.snapshots(&name)? {
                let saved = match Snapshot::open(&path) {
                    Ok(snapshot) => snapshot.manifest.record,
                    Err(snapshot::Error::Damaged { .. }) => None,
                    Err(snapshot::Error::Newer { path, version }) => {
                        return Err(Error::Newer { path, version });
                    }
                    Err(error) if path.exists() => return Err(Error::State(error)),
                    Err(_) => None,
                };
                all.extend(saved.map(|it| (format!("{name}@{tag}"), it.relocate(self.0))));
            }
        }
        Ok(all)
    }

    /// Whoever changes a VM holds this.
    pub(super) fn lock(self, name: &str) -> Result<Lock, crate::Error> {
        check_name(name)?;
        Ok(Lock::acquire(
            &self.lock_path(name)?,
            &format!("another command on {name}"),
        )?)
    }

    fn lock_path(self, name: &str) -> Result<PathBuf, crate::Error> {
        Ok(RunDir::root(&self.0.dir)?.join(format!("{}.vm.lock", name.to_ascii_lowercase())))
    }

    /// Makes an empty folder for a VM that does not exist yet.
    pub(super) fn claim(self, name: &str) -> Result<Lock, crate::Error> {
        check_name(name)?;
        let lock = Lock::try_acquire(&self.lock_path(name)?)?;
        let lock = lock
            .filter(|_| !self.exists(name))
            .ok_or_else(|| Error::Exists(name.into()))?;
        if self.0.store.get(name)?.is_some() {
            return Err(Error::IsModel(name.into()).into());
        }
        let folder = self.folder(name);
        files::remove(&folder)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)
            .at("create", &folder)?;
        Ok(lock)
    }

    pub(super) fn write(self, record: &Record) -> Result<(), crate::Error> {
        self.0.announce()?;
        let json = serde_json::to_vec_pretty(record).map_err(std::io::Error::other)?;
        Ok(files::write_atomic(
            self.folder(&record.name).join(RECORD),
            json,
        )?)
    }

    /// The record goes first, so that half a VM is never listed.
    pub(super) fn remove(self, name: &str) -> Result<u64, Error> {
        let folder = self.folder(name);
        Ok(files::remove(&folder.join(RECORD))? + files::remove(&folder)?)
    }

    /// Removes what killed commands left.
    pub(crate) fn prune(self) -> Result<Vec<Freed>, crate::Error> {
        let mut freed = Vec::new();
        for name in self.names().iter().filter(|name| check_name(name).is_ok()) {
            let Some(_lock) = Lock::try_acquire(&self.lock_path(name)?)? else {
                continue;
            };
            let path = self.folder(name);
            if self.exists(name) {
                freed.extend(snapshot::sweep(&path)?);
                freed.extend(snapshot::sweep(&self.snapshots_folder(name))?);
            } else {
                let bytes = files::remove(&path)?;
                freed.push(Freed {
                    kind: "draft",
                    path,
                    bytes,
                });
            }
        }
        Ok(freed)
    }
}
