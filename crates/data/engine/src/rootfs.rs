//! The guest's root file system, in memory, before it is archived.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The contents of files, by their paths in the guest.
pub type RootFs = BTreeMap<PathBuf, Vec<u8>>;

/// A file's path on the host, and its path in the guest's folder `dir`.
pub fn guest_mapping(dir: &str, path: PathBuf) -> (PathBuf, PathBuf) {
    let guest = Path::new(dir).join(path.file_name().unwrap_or_default());
    (path, guest)
}
