//! The crate's errors. Each message is complete without a chain of sources.

use std::io;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

const FREE_SPACE_HINT: &str = "; free some disk space, as `nearmetal prune` may, and try again";

/// A failed file operation.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}{}", path.display(), next_step(cause))]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error(
        "no space in {}: {} more is needed and {} is free{FREE_SPACE_HINT}",
        folder.display(),
        ByteSize(*needed).display().si(),
        ByteSize(*free).display().si()
    )]
    NoSpace {
        folder: PathBuf,
        needed: u64,
        free: u64,
    },
    #[error("{} is damaged: {cause}; {remedy}", path.display())]
    Damaged {
        path: PathBuf,
        cause: String,
        remedy: &'static str,
    },
    #[error("{} has version {version}, which is newer than this nearmetal reads; upgrade it", path.display())]
    Newer { path: PathBuf, version: u64 },
}

fn next_step(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => FREE_SPACE_HINT,
        io::ErrorKind::PermissionDenied => "; check its owner and permissions",
        _ => "",
    }
}

/// Adds the action and the path to an I/O error: `fs::read(&path).at("read", &path)?`.
pub trait At<T> {
    /// `action` completes the words "cannot … PATH".
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|cause| Error::Io {
            action,
            path: path.as_ref().to_owned(),
            cause,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_holds_the_cause_and_the_next_step() {
        let full: io::Result<()> = Err(io::Error::new(io::ErrorKind::StorageFull, "no space"));
        let error = full.at("write", "/a b").unwrap_err();
        assert_eq!(
            error.to_string(),
            "cannot write /a b: no space; free some disk space, as `nearmetal prune` may, and try again"
        );
        assert!(std::error::Error::source(&error).is_none());
    }
}
