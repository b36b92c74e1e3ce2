//! A home's VMs in Lume's store.
//!
//! A guest runs on a clone of its own, which goes when it ends. A snapshot's disk is never booted,
//! so records share one by its name. It goes when no record names it.
//!
//! ```text
//! lume/password      of this home's guests
//! lume/claims/NAME   locked while a process uses that VM
//! ```

use std::path::PathBuf;

use engine::CacheKey;
use files::{At, Freed, Lock};
use home::Home;

use super::cli::{Cli, VmDetails};
use super::{MOST_GUESTS, secret};
use crate::{Error, LumeError as Lume};

const RUN: &str = "run";
const KEPT: &str = "kept";

#[derive(Clone, Debug)]
pub struct Disks {
    folder: PathBuf,
    /// The prefix of the names of this home's VMs, and of no other.
    prefix: String,
    pub password: String,
}

/// A lock on one of Lume's VMs, which keeps it from being swept.
#[derive(Debug)]
pub struct DiskLock {
    pub name: String,
    path: PathBuf,
    _lock: Lock,
}

impl Drop for DiskLock {
    fn drop(&mut self) {
        drop(std::fs::remove_file(&self.path));
    }
}

impl Disks {
    pub fn open(home: &Home) -> Result<Self, Error> {
        let folder = home.dir.join("lume");
        let path = folder.join("password");
        if !path.exists() {
            let _lock = Lock::acquire(&folder.join("lock"), "another macOS guest's start")?;
            if !path.exists() {
                files::write_atomic(&path, secret()?)?;
            }
        }
        let password = std::fs::read_to_string(&path).at("read", &path)?;
        // Neither a copy of this home nor a new one in its place may sweep what is ours.
        let path = folder.canonicalize().at("open", &folder)?;
        let key = CacheKey::default().bytes(path.as_os_str().as_encoded_bytes());
        Ok(Self {
            prefix: format!("nearmetal-{}-", &key.bytes(&password).name()[..8]),
            password,
            folder,
        })
    }

    /// Whether the home has ever started a macOS guest.
    pub fn are_used(home: &Home) -> bool {
        home.dir.join("lume").is_dir()
    }

    /// Locks a new name for a guest, unless the limit on guests has been reached.
    pub fn admit(&self, lume: &Cli) -> Result<DiskLock, Error> {
        let path = self.folder.join("lock");
        // Quietly, since clones that start together all pass here.
        let lock = std::fs::File::create(&path).at("create", &path)?;
        lock.lock().at("lock", &path)?;
        let guests = self.guests(lume);
        let name = guests.and_then(|guests| match guests.len() {
            ..MOST_GUESTS => self.fresh(RUN),
            _ => Err(Error::NoRoom(Lume::Full(guests).to_string())),
        });
        lock.unlock().at("unlock", &path)?;
        name
    }

    /// Locks a new name for a snapshot's disk.
    pub fn keep(&self) -> Result<DiskLock, Error> {
        self.fresh(KEPT)
    }

    /// The macOS guests that Lume runs for anyone, and our guests that are about to start.
    pub fn guests(&self, lume: &Cli) -> Result<Vec<String>, Error> {
        let running = lume.list()?.into_iter().filter(VmDetails::is_macos_guest);
        let mut names: Vec<_> = running.map(|vm| vm.name).collect();
        for path in files::children(&self.folder.join("claims"))? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if self.kind(&name) == Some(RUN) && self.try_lock(&name)?.is_none() {
                names.push(name.into());
            }
        }
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// Deletes the clones that killed processes left, and the disks that no record names.
    pub fn sweep(&self, lume: &Cli, is_named: impl Fn(&str) -> bool) -> Result<Vec<Freed>, Error> {
        let mut freed = Vec::new();
        for VmDetails { name, .. } in lume.list()? {
            let Some(kind) = self.kind(&name) else {
                continue;
            };
            let Some(_lock) = self.try_lock(&name)? else {
                continue;
            };
            // Asked after taking the lock, which a snapshot holds until its record is written.
            if (kind == RUN || !is_named(&name)) && lume.has(&name)? {
                lume.delete(&name)?;
                freed.push(Freed {
                    kind: "disk",
                    path: name.into(),
                    // Clones share their blocks, so no one can tell.
                    bytes: 0,
                });
            }
        }
        Ok(freed)
    }

    fn kind<'a>(&self, name: &'a str) -> Option<&'a str> {
        Some(name.strip_prefix(&self.prefix)?.split_once('-')?.0)
    }

    fn fresh(&self, kind: &str) -> Result<DiskLock, Error> {
        loop {
            if let Some(lock) =
                self.try_lock(&format!("{}{kind}-{}", self.prefix, &secret()?[..8]))?
            {
                return Ok(lock);
            }
        }
    }

    /// Locks a name. `None` if another process has it.
    fn try_lock(&self, name: &str) -> Result<Option<DiskLock>, Error> {
        let path = self.folder.join("claims").join(name);
        Ok(Lock::try_acquire(&path)?.map(|lock| DiskLock {
            name: name.into(),
            path,
            _lock: lock,
        }))
    }
}
