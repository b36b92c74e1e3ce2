//! Disk space: sizes, free space and removal.

use std::fs;
use std::path::{Path, PathBuf};

use crate::lock::unless_absent;
use crate::{At, Error};

/// An unused file or folder that has been deleted.
#[derive(Debug)]
pub struct Freed {
    /// The kind of file, in a word.
    pub kind: &'static str,
    pub path: PathBuf,
    pub bytes: u64,
}

impl Freed {
    /// Deletes `path`.
    pub fn remove(kind: &'static str, path: PathBuf) -> Result<Self, Error> {
        remove(&path).map(|bytes| Self { kind, path, bytes })
    }
}

/// A folder's entries, sorted. An absent folder has none.
pub fn children(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = unless_absent(fs::read_dir(folder)).at("list", folder)?;
    let mut paths = entries
        .into_iter()
        .flatten()
        .map(|entry| Ok(entry.at("list", folder)?.path()))
        .collect::<Result<Vec<_>, _>>()?;
    paths.sort();
    Ok(paths)
}

/// The bytes in a file, or in all the files under a folder. Links are not followed.
pub fn size(path: &Path) -> Result<u64, Error> {
    match unless_absent(fs::symlink_metadata(path)).at("read", path)? {
        Some(status) if status.is_dir() => children(path)?.iter().map(|child| size(child)).sum(),
        Some(status) if status.is_file() => Ok(status.len()),
        _ => Ok(0),
    }
}

/// Removes a file, a link or a whole folder, if it is there, and returns its [`size`].
pub fn remove(path: &Path) -> Result<u64, Error> {
    let bytes = size(path)?;
    let removal = if path.is_dir() {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    };
    unless_absent(removal).at("remove", path)?;
    Ok(bytes)
}

/// Fails if the disk of `folder`, which need not exist yet, has fewer than `needed` bytes free.
pub fn check_space(folder: &Path, needed: u64) -> Result<(), Error> {
    let mut disks = folder.ancestors().map(rustix::fs::statvfs);
    // Some network file systems report a size of zero.
    let disk = disks.find_map(Result::ok).filter(|disk| disk.f_blocks > 0);
    match disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
        Some(free) if free < needed => Err(Error::NoSpace {
            folder: folder.to_owned(),
            needed,
            free,
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write_atomic;

    #[test]
    fn a_removal_counts_files_and_follows_no_link() {
        let root = tempfile::tempdir().unwrap();
        let path = |name| root.path().join(name);
        for name in ["doomed/a", "doomed/deep/b", "kept/c"] {
            write_atomic(path(name), "12345").unwrap();
        }
        for link in ["doomed/link", "link"] {
            std::os::unix::fs::symlink(path("kept"), path(link)).unwrap();
        }
        for (name, bytes) in [("doomed", 10), ("link", 0), ("absent", 0)] {
            assert_eq!(remove(&path(name)).unwrap(), bytes);
        }
        assert_eq!(children(root.path()).unwrap(), [path("kept")]);
        assert_eq!(size(root.path()).unwrap(), 5);
    }
}
