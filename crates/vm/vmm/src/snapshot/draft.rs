//! A snapshot that is being written. It gets its name only when it is whole.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use files::{At, Freed, Lock};
use tempfile::NamedTempFile;
use zerocopy::IntoBytes;

use super::file::{BUFFER, Extent, FORMAT, Header, Index, MAGIC, Manifest, Part};
use crate::SnapshotError as Error;

const PREFIX: &str = ".draft-";

#[derive(Debug)]
pub struct Draft {
    folder: PathBuf,
    out: BufWriter<NamedTempFile>,
    written: u64,
    limit: u64,
    sum: crc32fast::Hasher,
    parts: BTreeMap<Part, Extent>,
    /// The first write error. A full disk must not end the VM, so the error is held back until the VM
    /// runs again.
    error: Option<io::Error>,
}

impl Draft {
    /// Starts a draft. Only its owner can read it, or enter the folders that this makes.
    pub fn new(folder: &Path, limit: u64) -> Result<Self, Error> {
        files::create_private(folder)?;
        sweep(folder)?;
        let file = loop {
            let file =
                NamedTempFile::with_prefix_in(PREFIX, folder).at("create a file in", folder)?;
            drop(file.as_file().lock());
            // Unless another process swept it just before we had the lock.
            if file.path().exists() {
                break file;
            }
        };
        let mut draft = Self {
            folder: folder.into(),
            out: BufWriter::with_capacity(BUFFER, file),
            written: 0,
            limit,
            sum: crc32fast::Hasher::new(),
            parts: BTreeMap::new(),
            error: None,
        };
        draft
            .write_all(Header::default().as_bytes())
            .at("write in", folder)?;
        Ok(draft)
    }

    pub fn part<T>(
        &mut self,
        part: Part,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<T>,
    ) -> io::Result<T> {
        let (filled, extent) = self.extent(fill)?;
        self.parts.insert(part, extent);
        Ok(filled)
    }

    fn extent<T>(
        &mut self,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<T>,
    ) -> io::Result<(T, Extent)> {
        let offset = self.written;
        self.sum.reset();
        let filled = fill(self)?;
        let (bytes, crc32) = (self.written - offset, self.sum.clone().finalize());
        let extent = Extent {
            offset,
            bytes,
            crc32,
        };
        Ok((filled, extent))
    }

    /// The whole file, which is deleted unless it is given a name.
    pub fn finish(self, manifest: Manifest) -> Result<NamedTempFile, Error> {
        let folder = self.folder.clone();
        self.seal(manifest)
            .map_err(|cause| Error::Write { folder, cause })
    }

    fn seal(mut self, manifest: Manifest) -> io::Result<NamedTempFile> {
        let parts = std::mem::take(&mut self.parts);
        let json = serde_json::to_vec(&Index { manifest, parts })?;
        let ((), index) = self.extent(|out| out.write_all(&json))?;
        self.error.map_or(Ok(()), Err)?;
        let header = Header {
            magic: MAGIC,
            version: FORMAT.version.into(),
            index_crc32: index.crc32.into(),
            index_offset: index.offset.into(),
        };
        let file = self.out.into_inner().map_err(io::Error::from)?;
        file.as_file().write_all_at(header.as_bytes(), 0)?;
        Ok(file)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.written += bytes.len() as u64;
        if self.written > self.limit {
            let cause = "it is larger than snapshot_budget in config.toml";
            self.error.get_or_insert_with(|| io::Error::other(cause));
        }
        if self.error.is_none() {
            self.sum.update(bytes);
            self.error = self.out.write_all(bytes).err();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives the snapshot at `from` another name, in one step that survives a power cut. The two share
/// their blocks, unless the file system has no hard links.
pub fn link(from: &Path, to: &Path) -> Result<(), Error> {
    let folder = to.parent().expect("a snapshot is in a folder");
    files::create_private(folder)?;
    let make = |draft: &Path| match fs::hard_link(from, draft) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            fs::copy(from, draft).map(drop)
        }
        other => other,
    };
    let draft = tempfile::Builder::new()
        .prefix(PREFIX)
        .make_in(folder, make);
    // If `to` was this very file already, the rename leaves the draft, for its drop to remove.
    Ok(files::rename_durably(draft.at("create", to)?.path(), to)?)
}

/// Removes the drafts whose writers were killed.
pub fn sweep(folder: &Path) -> Result<Vec<Freed>, files::Error> {
    let mut freed = Vec::new();
    for path in files::children(folder)? {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        if name.starts_with(PREFIX.as_bytes())
            && let Ok(Some(_lock)) = Lock::try_exclusive(&path)
        {
            freed.push(Freed::remove("draft", path)?);
        }
    }
    Ok(freed)
}
