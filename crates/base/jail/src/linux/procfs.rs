//! Keeps Landlock rules on `/proc` files working.
//!
//! A rule names an inode. When memory is short the kernel forgets unused `/proc` entries, and the
//! next lookup makes a new inode that no rule covers. An entry that is open is not forgotten, so
//! we hold them open here, where the child does not see a stray descriptor.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::files;

/// Holds `path` open until a later call finds it gone.
pub(super) fn pin(path: &Path) {
    static PINNED: Mutex<BTreeMap<PathBuf, OwnedFd>> = Mutex::new(BTreeMap::new());

    let mut pinned = PINNED.lock().unwrap_or_else(PoisonError::into_inner);
    pinned.retain(|path, _| path.exists());
    // A file that cannot be pinned can only become unreadable, which is the safe way to fail.
    if let Ok(fd) = files::open(path) {
        pinned.insert(path.into(), fd);
    }
}

/// Pins the entries under `/proc/self` that a new child may be granted.
pub(super) fn pin_own(pid: u32) {
    for name in ["maps", "pagemap", "task"] {
        pin(format!("/proc/{pid}/{name}").as_ref());
    }
}
