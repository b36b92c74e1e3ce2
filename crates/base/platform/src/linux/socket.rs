use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::net::{SendFlags, send};

use super::file::descriptor_path;

/// A name for a Unix socket that fits the kernel's 108 bytes, however long its folder's path is.
#[derive(Debug)]
pub struct ShortPath {
    path: PathBuf,
    _dir: File,
}

impl ShortPath {
    pub fn new(dir: &Path, name: &str) -> io::Result<Self> {
        let dir = File::open(dir)?;
        Ok(Self {
            path: Path::new(&descriptor_path(dir.as_raw_fd())).join(name),
            _dir: dir,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Sends a few bytes on a blocking socket, or fails if that would mean waiting.
pub fn send_now(socket: &UnixStream, bytes: &[u8]) -> io::Result<usize> {
    Ok(send(
        socket,
        bytes,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )?)
}
