//! The registry of named VMs. Readers take no lock, as each file is replaced whole.
//!
//! ```text
//! vms/NAME/vm.json                  the record; a folder without one is no VM
//! vms/NAME/base.snapshot            the state that it starts from, if any
//! vms/NAME/snapshots/TAG.snapshot
//! ```

use std::path::PathBuf;

use files::{At, Lock, StagedFile};

use crate::record::FORMAT;
use crate::{Error, Home, Record, RunDir, check_name};

const RECORD: &str = "vm.json";

#[derive(Clone, Copy, Debug)]
pub struct Registry<'a>(&'a Home);

impl<'a> Registry<'a> {
    pub fn new(home: &'a Home) -> Self {
        Self(home)
    }

    fn root(self) -> PathBuf {
        self.0.dir.join("vms")
    }

    /// A VM's folder. Names match in any case.
    pub fn folder(self, name: &str) -> PathBuf {
        self.root().join(name.to_ascii_lowercase())
    }

    pub fn base(self, name: &str) -> PathBuf {
        self.folder(name).join("base.snapshot")
    }

    pub fn snapshots_folder(self, name: &str) -> PathBuf {
        self.folder(name).join("snapshots")
    }

    pub fn snapshot(self, name: &str, tag: &str) -> Result<PathBuf, Error> {
        check_name(tag)?;
        Ok(self.snapshots_folder(name).join(format!("{tag}.snapshot")))
    }

    /// Whether the VM exists, even with a damaged record.
    pub fn exists(self, name: &str) -> bool {
        check_name(name).is_ok() && self.folder(name).join(RECORD).exists()
    }

    pub fn get(self, name: &str) -> Result<Option<Record>, Error> {
        if check_name(name).is_err() {
            return Ok(None);
        }
        let path = self.folder(name).join(RECORD);
        match FORMAT.read::<Record>(&path)? {
            Some(record) if !record.name.eq_ignore_ascii_case(name) => Err(FORMAT
                .damaged(&path, "it has the name of another VM")
                .into()),
            record => Ok(record.map(|record| record.relocate(self.0))),
        }
    }

    pub fn require(self, name: &str) -> Result<Record, Error> {
        self.get(name)?.ok_or_else(|| Error::UnknownVm(name.into()))
    }

    /// The names of the VMs' folders, including VMs whose creation never finished.
    pub fn names(self) -> Vec<String> {
        let folders = files::children(&self.root()).unwrap_or_default();
        let name = |folder: &PathBuf| Some(folder.file_name()?.to_str()?.into());
        folders.iter().filter_map(name).collect()
    }

    /// The records, sorted by name.
    pub fn list(self) -> Vec<Result<Record, Error>> {
        self.names()
            .iter()
            .filter_map(|name| self.get(name).transpose())
            .collect()
    }

    /// Takes the lock that is held while a VM is changed.
    pub fn lock(self, name: &str) -> Result<Lock, Error> {
        let holder = format!("another command on {name}");
        Ok(Lock::acquire(&self.lock_path(name)?, &holder)?)
    }

    pub fn try_lock(self, name: &str) -> Result<Option<Lock>, Error> {
        Ok(Lock::try_acquire(&self.lock_path(name)?)?)
    }

    fn lock_path(self, name: &str) -> Result<PathBuf, Error> {
        check_name(name)?;
        Ok(RunDir::root(&self.0.dir)?.join(format!("{}.vm.lock", name.to_ascii_lowercase())))
    }

    /// Makes an empty folder for a VM that does not exist yet.
    pub fn claim(self, name: &str) -> Result<Lock, Error> {
        let lock = self.try_lock(name)?;
        let lock = lock
            .filter(|_| !self.exists(name))
            .ok_or_else(|| Error::VmExists(name.into()))?;
        self.0.check_unused(name)?;
        let folder = self.folder(name);
        files::remove(&folder)?;
        files::create_private(&folder)?;
        Ok(lock)
    }

    /// Writes a record, which becomes the VM's when it is committed.
    pub fn stage(self, record: &Record) -> Result<StagedFile, Error> {
        self.0.link_from_cache()?;
        let json = serde_json::to_vec_pretty(record).map_err(std::io::Error::other);
        let path = self.folder(&record.name).join(RECORD);
        Ok(StagedFile::new(&path, &json.at("write", &path)?)?)
    }

    /// Removes a VM, the record first, so that half a VM is never listed.
    pub fn remove(self, name: &str) -> Result<u64, Error> {
        let folder = self.folder(name);
        Ok(files::remove(&folder.join(RECORD))? + files::remove(&folder)?)
    }
}
