//! A prompt on disk: its state as the guest wrote it, an index in JSON, and a trailer.
//!
//! The trailer has the index's checksum, and the index has the state's. A file is not synced: after a
//! power cut its checksums fail, and it is a miss.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use files::{At, Error, Freed, Lock};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Origin, Prompt, Tenant};

pub const EXTENSION: &str = "prompt";
const MAGIC: [u8; 8] = *b"nmprompt";
const VERSION: u32 = 1;
const MAX_INDEX_BYTES: u64 = 16 << 20;
const BUFFER: usize = 256 << 10;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Trailer {
    state_bytes: U64,
    index_crc32: U32,
    version: U32,
    magic: [u8; 8],
}

#[derive(Serialize, Deserialize)]
struct Index {
    prompt: Prompt,
    origin: Origin,
    state_crc32: u32,
}

/// An open file whose index has passed its checksum.
pub(crate) struct Stored {
    pub prompt: Prompt,
    pub origin: Origin,
    pub state_bytes: u64,
    pub file: File,
    state_crc32: u32,
}

impl Stored {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (file, mut trailer) = (File::open(path)?, Trailer::default());
        let end = file
            .metadata()?
            .len()
            .checked_sub(size_of::<Trailer>() as u64);
        let end = end.ok_or_else(damaged)?;
        file.read_exact_at(trailer.as_mut_bytes(), end)?;
        let state_bytes = trailer.state_bytes.get();
        let length = end.checked_sub(state_bytes).filter(|&length| {
            length <= MAX_INDEX_BYTES && (trailer.magic, trailer.version.get()) == (MAGIC, VERSION)
        });
        let mut json = vec![
            0;
            length
                .and_then(|it| it.try_into().ok())
                .ok_or_else(damaged)?
        ];
        file.read_exact_at(&mut json, state_bytes)?;
        if crc32fast::hash(&json) != trailer.index_crc32.get() {
            return Err(damaged());
        }
        let Index {
            prompt,
            origin,
            state_crc32,
        } = serde_json::from_slice(&json)?;
        Ok(Self {
            prompt,
            origin,
            state_bytes,
            file,
            state_crc32,
        })
    }

    /// Reads the whole state, and fails unless its checksum holds.
    pub fn verify(&self) -> io::Result<()> {
        let sum = copy(&self.file, self.state_bytes, &mut io::sink())?;
        (sum == self.state_crc32).then_some(()).ok_or_else(damaged)
    }
}

/// Writes a new file in `folder`, which only the owner can enter. Its time is when it was `last_used`.
pub(crate) fn write(
    folder: &Path,
    (prompt, origin): (&Prompt, &Origin),
    (state, state_bytes): (&File, u64),
    last_used: SystemTime,
) -> Result<PathBuf, Error> {
    files::create_private(folder)?;
    let write = || {
        let (prefix, suffix) = (format!("{}.", prompt.tenant), format!(".{EXTENSION}"));
        let mut out = tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(&suffix)
            .tempfile_in(folder)?;
        // Until its trailer is there it looks damaged, and the lock keeps `prune` off it.
        drop(out.as_file().lock());
        let json = serde_json::to_vec(&Index {
            prompt: prompt.clone(),
            origin: origin.clone(),
            state_crc32: copy(state, state_bytes, &mut out)?,
        })?;
        let trailer = Trailer {
            state_bytes: state_bytes.into(),
            index_crc32: crc32fast::hash(&json).into(),
            version: VERSION.into(),
            magic: MAGIC,
        };
        out.write_all(&[&json, trailer.as_bytes()].concat())?;
        out.as_file().set_modified(last_used)?;
        io::Result::Ok(out.keep()?.1)
    };
    write().at("write in", folder)
}

/// Removes the files of the tenants that `is_dropped`, from each VM's folder under `root`.
pub fn remove_tenants(root: &Path, is_dropped: impl Fn(&Tenant) -> bool) -> Result<(), Error> {
    for path in all(root)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name
            .split_once('.')
            .is_some_and(|(id, _)| is_dropped(&Tenant(id.into())))
        {
            files::remove(&path)?;
        }
    }
    Ok(())
}

/// Removes the files under `root` that are damaged, and those whose models are gone.
pub fn prune(root: &Path) -> Result<Vec<Freed>, Error> {
    let mut freed = Vec::new();
    for path in all(root)? {
        if !Stored::open(&path).is_ok_and(|stored| stored.origin.model.exists())
            && let Ok(Some(_lock)) = Lock::try_exclusive(&path)
        {
            freed.push(Freed::remove("prompt", path)?);
        }
    }
    Ok(freed)
}

fn all(root: &Path) -> Result<Vec<PathBuf>, Error> {
    let folders = files::children(root)?.into_iter().filter(|it| it.is_dir());
    let paths: Result<Vec<_>, _> = folders.map(|folder| files::children(&folder)).collect();
    Ok(paths?.concat())
}

/// Copies the first `bytes` of a file, and returns their checksum.
fn copy(from: &File, bytes: u64, to: &mut impl Write) -> io::Result<u32> {
    let (mut buffer, mut sum) = (vec![0; BUFFER], crc32fast::Hasher::new());
    for offset in (0..bytes).step_by(BUFFER) {
        let chunk =
            &mut buffer[..usize::try_from(bytes - offset).map_or(BUFFER, |it| it.min(BUFFER))];
        from.read_exact_at(chunk, offset)?;
        sum.update(chunk);
        to.write_all(chunk)?;
    }
    Ok(sum.finalize())
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it fails its checksum")
}
