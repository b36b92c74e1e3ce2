use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

/// The size of the path in a socket's address on macOS, with the final NUL.
const PATH_BYTES: usize = 104;

/// A name for a Unix socket that fits the kernel's limit, however long its folder's path is.
#[derive(Debug)]
pub struct ShortPath {
    path: PathBuf,
    /// A temporary folder with a link to the socket's folder, if that folder's path is too long.
    _link_dir: Option<TempDir>,
}

impl ShortPath {
    pub fn new(dir: &Path, name: &str) -> io::Result<Self> {
        let dir = dir.canonicalize()?;
        let path = dir.join(name);
        if path.as_os_str().len() < PATH_BYTES {
            return Ok(Self {
                path,
                _link_dir: None,
            });
        }
        // Not in `TMPDIR`, which may be long too.
        let link_dir = tempfile::Builder::new()
            .prefix("nearmetal-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in("/tmp")?;
        let link = link_dir.path().join("run");
        symlink(dir, &link)?;
        Ok(Self {
            path: link.join(name),
            _link_dir: Some(link_dir),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Sends a few bytes on a blocking socket that has no other writer, or fails if that would mean
/// waiting.
pub fn send_now(mut socket: &UnixStream, bytes: &[u8]) -> io::Result<usize> {
    // On macOS `MSG_DONTWAIT` does not keep a send from waiting for buffer space.
    let mut fds = [PollFd::new(socket, PollFlags::OUT)];
    match rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => socket.write(bytes),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_long_path_goes_through_a_link_that_leaves_with_it() {
        let home = tempfile::tempdir_in("/tmp").unwrap();
        let home = home.path().canonicalize().unwrap();
        let direct = ShortPath::new(&home, "a.sock").unwrap();
        assert_eq!(direct.path(), home.join("a.sock"));

        let dir = home.join("é".repeat(100));
        std::fs::create_dir(&dir).unwrap();
        let socket = ShortPath::new(&dir, "a.sock").unwrap();
        let _listener = UnixListener::bind(socket.path()).unwrap();
        UnixStream::connect(socket.path()).unwrap();
        let link_dir = socket.path().ancestors().nth(2).unwrap().to_owned();
        assert_eq!(link_dir.metadata().unwrap().permissions().mode() & 0o077, 0);
        drop(socket);
        assert!(dir.join("a.sock").exists() && !link_dir.exists());
    }

    #[test]
    fn a_reader_that_has_stopped_or_gone_holds_no_sender_up() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        assert_eq!(send_now(&ours, &[0; 8]).unwrap(), 8);
        let mut sends = std::iter::repeat_with(|| send_now(&ours, &[0; 8]));
        let full = sends.find_map(Result::err).unwrap();
        assert_eq!(full.kind(), io::ErrorKind::WouldBlock);
        drop(theirs);
        assert!(send_now(&ours, &[0; 8]).is_err());
    }
}
