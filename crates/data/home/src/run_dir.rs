//! Private folders for sockets, which clean up after a `kill -9`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use files::{At, Error, Lock};
use tempfile::TempDir;

/// A folder that lasts as long as this value, or at worst until the next `RunDir` is made.
#[derive(Debug)]
pub struct RunDir {
    dir: TempDir,
    _in_use: Lock,
}

impl RunDir {
    /// The folder of a home's sockets and locks.
    pub fn root_path(home: &Path) -> PathBuf {
        home.join("run")
    }

    /// Makes that folder, which only its owner can enter.
    pub fn root(home: &Path) -> Result<PathBuf, Error> {
        let root = Self::root_path(home);
        files::create_private(&root)?;
        Ok(root)
    }

    pub fn new(home: &Path) -> Result<Self, Error> {
        let root = Self::root(home)?;
        // No one may sweep between our making the folder and our locking it.
        let sweeping = File::open(&root).at("open", &root)?;
        sweeping.lock().at("lock", &root)?;
        for dir in files::children(&root)? {
            if dir.is_dir() && Lock::try_acquire(&dir.join("lock")).is_ok_and(|free| free.is_some())
            {
                drop(fs::remove_dir_all(dir));
            }
        }
        let dir = TempDir::with_prefix_in("vm-", &root).at("create a folder in", &root)?;
        let in_use = Lock::acquire(&dir.path().join("lock"), "a new folder")?;
        sweeping.unlock().at("unlock", &root)?;
        Ok(Self {
            dir,
            _in_use: in_use,
        })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }
}

/// A name for a Unix socket that fits the kernel's limit, however long its folder's path is.
#[derive(Debug)]
pub struct SocketPath(platform::ShortPath);

impl SocketPath {
    pub fn new(dir: &Path, name: &str) -> Result<Self, Error> {
        Ok(Self(platform::ShortPath::new(dir, name).at("open", dir)?))
    }
}

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    #[test]
    fn only_folders_that_no_one_holds_are_swept() {
        let home = tempfile::tempdir().unwrap();
        let live = RunDir::new(home.path()).unwrap();
        let left = home.path().join("run/vm-left");
        files::write_atomic(left.join("lock"), "").unwrap();
        let _next = RunDir::new(home.path()).unwrap();
        assert!(live.path().exists() && !left.exists());
    }

    #[test]
    fn a_socket_works_under_a_long_path() {
        let home = tempfile::tempdir().unwrap();
        let dir = RunDir::new(&home.path().join("é".repeat(100))).unwrap();
        let socket = SocketPath::new(dir.path(), "a.sock").unwrap();
        let _listener = UnixListener::bind(&socket).unwrap();
        UnixStream::connect(&socket).unwrap();
        assert!(dir.path().join("a.sock").exists());
    }
}
