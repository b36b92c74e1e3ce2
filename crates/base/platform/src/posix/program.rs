//! Only Linux can run a file that has been replaced. Elsewhere the best that we can do is notice.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;

/// A path that runs this very program. It fails if the file has been replaced since the first call.
pub fn program() -> io::Result<PathBuf> {
    static OURS: LazyLock<io::Result<Program>> =
        LazyLock::new(|| Program::at(std::env::current_exe()?.canonicalize()?));
    let ours = OURS.as_ref();
    ours.map_err(|cause| io::Error::new(cause.kind(), cause.to_string()))?
        .unchanged()
}

#[derive(PartialEq, Eq)]
struct Program {
    path: PathBuf,
    inode: u64,
    modified: (i64, i64),
}

impl Program {
    fn at(path: PathBuf) -> io::Result<Self> {
        let file = path.metadata()?;
        Ok(Self {
            path,
            inode: file.ino(),
            modified: (file.mtime(), file.mtime_nsec()),
        })
    }

    fn unchanged(&self) -> io::Result<PathBuf> {
        match Self::at(self.path.clone()) {
            Ok(now) if now == *self => Ok(now.path),
            _ => Err(io::Error::other(format!(
                "{} has been replaced or removed since it started",
                self.path.display()
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_upgrade_under_a_running_program_is_noticed() {
        assert!(program().unwrap().is_file());

        let dir = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|name| dir.path().join(name));
        fs::write(&old, "1").unwrap();
        fs::write(&new, "2").unwrap();
        let running = Program::at(old.clone()).unwrap();
        assert_eq!(running.unchanged().unwrap(), old);
        fs::rename(new, old).unwrap();
        let error = running.unchanged().unwrap_err().to_string();
        assert!(error.contains("has been replaced"), "{error}");
    }
}
