//! Locks between processes.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::atomic::create_parent;
use crate::{At, Error};

/// A lock on a file or a folder, held until it is dropped or its process dies.
///
/// The holder of an exclusive lock may remove the file. Waiters notice that, and start again.
#[derive(Debug)]
#[must_use = "the lock is released when it is dropped"]
pub struct Lock(File);

impl Lock {
    /// Takes a lock file exclusively. If it is held, logs "Waiting for `waiting_for`", then waits.
    pub fn acquire(path: &Path, waiting_for: &str) -> Result<Self, Error> {
        if let Some(lock) = Self::try_acquire(path)? {
            return Ok(lock);
        }
        tracing::info!("Waiting for {waiting_for}");
        Self::acquire_silently(path)
    }

    /// Takes a lock file exclusively, where no one holds it for more than a moment.
    pub fn acquire_silently(path: &Path) -> Result<Self, Error> {
        loop {
            let lock = Self(create(path)?);
            lock.0.lock().at("lock", path)?;
            if lock.is_current(path)? {
                return Ok(lock);
            }
        }
    }

    /// Takes a lock file exclusively. `None` if it is held already.
    pub fn try_acquire(path: &Path) -> Result<Option<Self>, Error> {
        loop {
            let lock = Self(create(path)?);
            match lock.0.try_lock() {
                Ok(()) if lock.is_current(path)? => return Ok(Some(lock)),
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(cause)) => return Err(cause).at("lock", path),
            }
        }
    }

    /// Takes a shared lock on a file or folder, to mark it as in use. `None` if it is absent.
    pub fn share(path: &Path) -> Result<Option<Self>, Error> {
        while let Some(file) = unless_absent(File::open(path)).at("read", path)? {
            let lock = Self(file);
            // A user's model may lie on a file system without locks, and is no less usable.
            drop(lock.0.lock_shared());
            if lock.is_current(path)? {
                return Ok(Some(lock));
            }
        }
        Ok(None)
    }

    /// Locks a file or folder exclusively. `None` if someone [shares](Self::share) it.
    pub fn try_exclusive(path: &Path) -> Result<Option<Self>, Error> {
        let file = File::open(path).at("read", path)?;
        // Where locks do not work at all, as on NFS, the file must still be removable.
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            _ => Ok(Some(Self(file))),
        }
    }

    /// Whether `path` still names the file that we locked.
    fn is_current(&self, path: &Path) -> Result<bool, Error> {
        let identity = |status: fs::Metadata| (status.dev(), status.ino());
        let named = unless_absent(fs::metadata(path)).at("lock", path)?;
        let locked = self.0.metadata().at("lock", path)?;
        Ok(named.map(identity) == Some(identity(locked)))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked shares the descriptor.
        drop(self.0.unlock());
    }
}

fn create(path: &Path) -> Result<File, Error> {
    let open = || {
        create_parent(path)?;
        let file = File::options().create(true).append(true).open(path);
        file.at("lock", path)
    };
    // The last holder may remove the folder too, just after we have created it.
    open().or_else(|_| open())
}

pub(crate) fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_second_taker_waits_for_the_first_even_if_that_removes_the_file() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("new/lock");
        let first = Lock::acquire(&path, "nobody").unwrap();
        assert!(Lock::try_acquire(&path).unwrap().is_none());

        std::thread::scope(|scope| {
            let second = scope.spawn(|| Lock::acquire(&path, "the first"));
            std::thread::sleep(Duration::from_millis(50));
            assert!(!second.is_finished());
            fs::remove_file(&path).unwrap();
            drop(first);
            let _second = second.join().unwrap().unwrap();
            assert!(Lock::try_acquire(&path).unwrap().is_none());
        });
    }

    #[test]
    fn a_shared_lock_blocks_an_exclusive_one() {
        let folder = tempfile::tempdir().unwrap();
        let share = || Lock::share(folder.path()).unwrap().unwrap();
        let users = [share(), share()];
        assert!(Lock::try_exclusive(folder.path()).unwrap().is_none());
        drop(users);
        assert!(Lock::try_exclusive(folder.path()).unwrap().is_some());
        assert!(Lock::share(&folder.path().join("no")).unwrap().is_none());
    }
}
