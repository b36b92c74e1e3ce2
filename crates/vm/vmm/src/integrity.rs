//! The files that a VM computes from. They are mapped, so a write to one would show in its answers.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use files::WatchedFile;
use parking_lot::Mutex;

use crate::Error;
use crate::process::ProcessGroup;

/// A file that has changed under a VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChangedFile {
    pub path: PathBuf,
    /// The checksum that each of the VM's files had at its start, as others may have changed too.
    checksums: Vec<(PathBuf, u32)>,
}

#[derive(Debug, Default)]
pub(crate) struct Watchlist {
    files: Mutex<Vec<Arc<WatchedFile>>>,
    /// The first change that was found. An answer may still be on its way when the files are closed.
    changed: OnceLock<ChangedFile>,
}

impl Watchlist {
    pub fn add(&self, files: impl IntoIterator<Item = Arc<WatchedFile>>) {
        self.files.lock().extend(files);
    }

    /// Closes the files of a VM whose processes have gone, after a last check.
    pub fn close(&self) {
        drop(self.check());
        self.files.lock().clear();
    }

    pub fn checksum_of(&self, path: &Path) -> Option<u32> {
        let files = self.files.lock();
        Some(files.iter().find(|it| it.path == path)?.checksum)
    }

    /// Whether [`check`](Self::check) would pass without reading a file.
    pub fn is_untouched(&self) -> bool {
        let files = self.files.lock();
        self.changed.get().is_none() && files.iter().all(|it| it.is_untouched())
    }

    /// Fails if a file has been written to. It may block.
    pub fn check(&self) -> Result<(), Error> {
        self.check_each(WatchedFile::is_intact)
    }

    /// Like [`check`](Self::check), and ends the VM's processes on a failure.
    pub fn enforce(&self, group: &ProcessGroup) -> Result<(), Error> {
        self.check()
            .inspect_err(|error| group.fail(error.to_string()))
    }

    /// Also fails if a path names another file now, which a process that has just started may have opened.
    pub fn check_start(&self) -> Result<(), Error> {
        self.check_each(|it| it.is_at_path() && it.is_intact())
    }

    /// Fails while a file that changed under an earlier VM does not have its old contents back. Nothing
    /// else pins a file that is served in place, and half of it may have been overwritten.
    pub fn check_restored(&self, changed: &ChangedFile) -> Result<(), Error> {
        let differs =
            |(path, then): &&(PathBuf, u32)| self.checksum_of(path).is_some_and(|now| now != *then);
        changed
            .checksums
            .iter()
            .find(differs)
            .map_or(Ok(()), |(path, _)| {
                let (path, checksums) = (path.clone(), changed.checksums.clone());
                Err(Error::Changed(ChangedFile { path, checksums }))
            })
    }

    fn check_each(&self, is_good: impl Fn(&WatchedFile) -> bool) -> Result<(), Error> {
        let files = self.files.lock().clone();
        if self.changed.get().is_none()
            && let Some(file) = files.iter().find(|it| !is_good(it))
        {
            self.changed.get_or_init(|| ChangedFile {
                path: file.path.clone(),
                checksums: files
                    .iter()
                    .map(|it| (it.path.clone(), it.checksum))
                    .collect(),
            });
        }
        let changed = self.changed.get().cloned();
        changed.map_or(Ok(()), |it| Err(Error::Changed(it)))
    }
}
