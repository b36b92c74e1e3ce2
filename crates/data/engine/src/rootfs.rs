//! The guest's root file system, in memory, before it is archived.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The contents of files, by their paths in the guest.
pub type Tree = BTreeMap<PathBuf, Vec<u8>>;

/// A file's path here, and its path in the guest's folder `dir`.
pub fn inside(dir: &str, path: PathBuf) -> (PathBuf, PathBuf) {
    let there = Path::new(dir).join(path.file_name().unwrap_or_default());
    (path, there)
}
