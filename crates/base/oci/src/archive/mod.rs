//! An OCI image layout in a tar file. It is read in place, and never unpacked.

mod members;
mod write;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use files::At;
use oci_spec::image::{Descriptor, OciLayout};
use sha2::{Digest, Sha256};
use terminal::Progress;

use crate::source::{MAX_MANIFEST_BYTES, check_digest, check_size};
use crate::{Error, Source, label};

const LAYOUT: &str = "oci-layout";
const LAYOUT_VERSION: &str = "1.0.0";
const INDEX: &str = "index.json";
const BUFFER_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Archive {
    path: PathBuf,
    file: File,
    /// Where each member's bytes lie in the file.
    members: BTreeMap<PathBuf, Range<u64>>,
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let refuse = |cause: String| Error::refused(&path.display(), cause);
        if !path.metadata().at("read", path)?.is_file() {
            return Err(refuse("it is not a regular file".into()));
        }
        let file = File::open(path).at("read", path)?;
        let archive = Self {
            members: members::find(&file).map_err(refuse)?,
            path: path.into(),
            file,
        };
        let layout = archive.document(LAYOUT.as_ref())?;
        let layout: OciLayout = serde_json::from_slice(&layout)
            .map_err(|cause| refuse(format!("its {LAYOUT} is damaged: {cause}")))?;
        match layout.image_layout_version() {
            version if version.starts_with("1.") => Ok(archive),
            version => Err(refuse(format!(
                "its layout has version {version}, which is newer than this nearmetal reads; upgrade it"
            ))),
        }
    }

    fn member(&self, name: &Path) -> Result<Range<u64>, Error> {
        let lacks = || {
            let cause = "it is cut short, or is no OCI archive";
            Error::refused(self, format!("it has no {}, so {cause}", name.display()))
        };
        self.members.get(name).cloned().ok_or_else(lacks)
    }

    /// Reads a small member whole.
    fn document(&self, name: &Path) -> Result<Vec<u8>, Error> {
        let range = self.member(name)?;
        if range.end - range.start > MAX_MANIFEST_BYTES {
            let cause = format!("its {} is over {MAX_MANIFEST_BYTES} bytes", name.display());
            return Err(Error::refused(self, cause));
        }
        let mut bytes = Vec::new();
        self.read(range, |chunk| {
            bytes.extend_from_slice(chunk);
            Ok(())
        })?;
        Ok(bytes)
    }

    fn read(
        &self,
        range: Range<u64>,
        mut consume: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut chunk = vec![0; BUFFER_BYTES];
        for offset in range.clone().step_by(BUFFER_BYTES) {
            chunk.truncate((range.end - offset).try_into().unwrap_or(BUFFER_BYTES));
            let read = self.file.read_exact_at(&mut chunk, offset);
            read.at("read", &self.path)?;
            consume(&chunk)?;
        }
        Ok(())
    }

    /// Copies a blob to `out`, which writes to `path`, and then fails unless it has its digest.
    fn copy(&self, blob: &Descriptor, mut out: impl Write, path: &Path) -> Result<(), Error> {
        let range = self.member(&path_of(blob))?;
        check_size(self, blob, range.end - range.start)?;
        let mut progress = Progress::if_large(format!("Reading {}", label(blob)), blob.size());
        let mut hasher = Sha256::new();
        self.read(range, |chunk| {
            hasher.update(chunk);
            progress.advance(chunk.len() as u64);
            Ok(out.write_all(chunk).at("write", path)?)
        })?;
        let found = hex::encode(hasher.finalize());
        check_digest(self, blob.digest().as_ref(), &found)
    }
}

impl Source for Archive {
    fn root(&self) -> Result<Vec<u8>, Error> {
        self.document(INDEX.as_ref())
    }

    fn child(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.document(&path_of(descriptor))
    }

    fn save(&self, blob: &Descriptor, path: &Path) -> Result<(), Error> {
        let partial = path.with_extension("partial");
        self.copy(blob, File::create(&partial).at("create", path)?, path)?;
        Ok(std::fs::rename(&partial, path).at("create", path)?)
    }

    fn check(&self, blob: &Descriptor) -> Result<(), Error> {
        self.copy(blob, io::sink(), &self.path)
    }
}

impl fmt::Display for Archive {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(formatter)
    }
}

fn path_of(blob: &Descriptor) -> PathBuf {
    Path::new("blobs/sha256").join(blob.digest().digest())
}
