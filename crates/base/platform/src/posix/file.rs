//! Files that have no name.
//!
//! macOS has no `memfd`, and what its `shm_open` gives can be mapped but neither read nor written.
//! So these are deleted files in the user's own temporary folder.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};

use tempfile::NamedTempFile;

/// A file of zeros for processes to map. Nothing seals its size, so we never map it ourselves.
pub fn shared_memory(name: &str, size: u64) -> io::Result<File> {
    let file = temporary(name)?.into_file();
    file.set_len(size)?;
    Ok(file)
}

/// An empty file, which grows as it is written.
#[cfg(target_os = "macos")]
pub fn memory_file(name: &str) -> io::Result<File> {
    shared_memory(name, 0)
}

/// A file that no one can change, as its only descriptor is read-only.
pub fn sealed(name: &str, bytes: &[u8]) -> io::Result<OwnedFd> {
    let mut file = temporary(name)?;
    file.write_all(bytes)?;
    Ok(File::open(file.path())?.into())
}

/// The path by which a process opens its own descriptor `fd` again.
pub fn descriptor_path(fd: RawFd) -> String {
    format!("/dev/fd/{fd}")
}

fn temporary(name: &str) -> io::Result<NamedTempFile> {
    NamedTempFile::with_prefix(format!("nearmetal-{name}-"))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn shared_memory_is_zero_and_is_reached_only_by_its_descriptor() {
        let file = shared_memory("test", 4).unwrap();
        file.write_all_at(b"a", 2).unwrap();
        let path = descriptor_path(file.as_raw_fd());
        assert_eq!(fs::read(path).unwrap(), b"\0\0a\0");
        assert_eq!(file.metadata().unwrap().nlink(), 0);
    }

    #[test]
    fn a_sealed_file_is_read_from_its_start_and_cannot_be_changed() {
        let mut file = File::from(sealed("test", b"job").unwrap());
        assert!(file.write_all(b"x").is_err() && file.set_len(0).is_err());
        assert_eq!(file.metadata().unwrap().nlink(), 0);
        assert_eq!(io::read_to_string(file).unwrap(), "job");
    }
}
