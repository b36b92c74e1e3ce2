//! Versioned file formats. A file from a later release is refused untouched.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{At, Error};

#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// The version that this release writes, and the latest that it reads.
    pub version: u32,
    /// What the user should do about a damaged file.
    pub remedy: &'static str,
}

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

impl Format {
    pub fn check_version(self, path: &Path, version: u64) -> Result<(), Error> {
        if version > self.version.into() {
            let path = path.into();
            return Err(Error::Newer { path, version });
        }
        Ok(())
    }

    pub fn damaged(self, path: &Path, cause: impl ToString) -> Error {
        let (path, cause, remedy) = (path.into(), cause.to_string(), self.remedy);
        Error::Damaged {
            path,
            cause,
            remedy,
        }
    }

    /// Reads a JSON object that has a `version`. `None` if there is no such file.
    pub fn read<T: DeserializeOwned>(self, path: &Path) -> Result<Option<T>, Error> {
        match File::open(path).and_then(|file| crate::read_whole(&file)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            bytes => self.parse(path, &bytes.at("read", path)?).map(Some),
        }
    }

    pub fn parse<T: DeserializeOwned>(self, path: &Path, bytes: &[u8]) -> Result<T, Error> {
        let text = crate::decode(bytes).map_err(|cause| self.damaged(path, cause))?;
        let damaged = |cause| self.damaged(path, cause);
        // The version first, as the rest of a newer file may have any shape.
        let Versioned { version } = serde_json::from_str(&text).map_err(damaged)?;
        self.check_version(path, version)?;
        serde_json::from_str(&text).map_err(damaged)
    }
}
