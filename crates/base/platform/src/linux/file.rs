//! Files that have no name.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{OwnedFd, RawFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

/// A file in memory that no one can resize, as resizing would make its mappings fault.
pub fn shared_memory(name: &str, size: u64) -> io::Result<File> {
    let file = File::from(memfd_create(
        name,
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(size)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file)
}

/// An empty file in memory, which grows as it is written.
pub fn memory_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MemfdFlags::CLOEXEC)?.into())
}

/// A file in memory that no one can change.
pub fn sealed(name: &str, bytes: &[u8]) -> io::Result<OwnedFd> {
    let mut file = shared_memory(name, bytes.len() as u64)?;
    file.write_all(bytes)?;
    file.rewind()?;
    fcntl_add_seals(&file, SealFlags::WRITE)?;
    Ok(file.into())
}

/// The path by which a process opens its own descriptor `fd` again.
pub fn descriptor_path(fd: RawFd) -> String {
    format!("/proc/self/fd/{fd}")
}
