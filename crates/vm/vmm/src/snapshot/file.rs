//! A snapshot's file: a header, the parts of the state, and then an index in JSON.
//!
//! The header has the index's checksum, and the index has each part's. A file never changes once
//! it has its name, so VMs share one by hard links.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use control::Kernels;
use files::{At, Format};
use home::{Record, Target};
use plan::Capacity;
use prompts::{Content, Contents, Prompt, Tenant};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Conditions;
use crate::{Accel, SnapshotError as Error};

pub(super) const MAGIC: [u8; 8] = *b"nearsnap";
pub(super) const FORMAT: Format = Format {
    version: 1,
    remedy: "use another snapshot",
};
pub(super) const BUFFER: usize = 256 << 10;
const MAX_INDEX_BYTES: u64 = 16 << 20;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub magic: [u8; 8],
    pub version: U32,
    pub index_crc32: U32,
    /// The index's offset. The index goes on to the end of the file.
    pub index_offset: U64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Index {
    pub manifest: Manifest,
    pub parts: BTreeMap<Part, Extent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// Buffers and graphs, and so the KV cache.
    Device,
    /// QEMU's own state.
    Machine,
    /// The memory with the mailbox in it, and the guest's other memory.
    Shared,
    Private,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Extent {
    pub offset: u64,
    pub bytes: u64,
    pub crc32: u32,
}

/// The description of a snapshot's VM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// The time, in UTC by RFC 3339.
    pub created: String,
    pub target: String,
    pub model: String,
    pub model_path: PathBuf,
    pub record: Option<Record>,
    /// The running state. `None` if the snapshot is the record alone.
    pub state: Option<SavedState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedState {
    pub conditions: Conditions,
    pub guest: VirtualHardware,
    /// What the guest holds of its tenants. `None` if that was not recorded.
    pub contents: Option<Contents>,
}

impl SavedState {
    /// The guest's capacity, whatever today's defaults are. The model was `trained` for that context.
    pub fn capacity(&self, trained: Option<u64>) -> Capacity {
        (self.guest.capacity).unwrap_or_else(|| self.conditions.capacity(trained))
    }

    /// What the guest holds. Prompts whose tenants were not recorded serve only a home that has no keys.
    pub fn contents(&self, slots: u16) -> Contents {
        let unrecorded =
            || Contents::all(Content::Prompt(Prompt::unknown(Tenant::keyless())), slots);
        let mut contents = self.contents.clone().unwrap_or_else(unrecorded);
        contents.slots.resize(slots.into(), Content::Unusable);
        contents
    }
}

/// The virtual hardware. A saved guest runs only on the same hardware.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VirtualHardware {
    pub accel: Accel,
    pub board: String,
    /// Whether an arm64 guest's interrupt controller is GICv2, and not GICv3. It is asked of QEMU at a save.
    #[serde(default)]
    pub has_gicv2: bool,
    pub private_bytes: u64,
    /// Whether it has a second vCPU, on which llama-server decodes while the first serves HTTP.
    #[serde(default)]
    pub has_second_cpu: bool,
    /// Whether its device has the repacked weights.
    pub is_packed: bool,
    /// The kernels that computed the KV cache. The guest resumes on the same kernels.
    #[serde(default = "Kernels::stored_default")]
    pub kernels: Kernels,
    /// `None` for a guest that has its conditions' capacity, and whose driver cannot save a slot.
    pub capacity: Option<Capacity>,
    /// The layers that did not fit on its GPU. `None` without a GPU, and in a snapshot of 0.1.0.
    pub layers_on_cpu: Option<usize>,
    /// The rate of the host's TSC when it booted, while its clock counts that.
    pub tsc_mhz: Option<u32>,
}

impl Manifest {
    pub fn new(target: &Target, state: Option<SavedState>) -> Self {
        Self {
            created: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            target: target.name().into(),
            model: target.model.name.clone(),
            model_path: target.model.path.clone(),
            record: target.record.as_deref().map(Record::without_previous),
            state,
        }
    }
}

/// An open file whose index has passed its checksum. Each part is checked as it is read.
#[derive(Debug)]
pub struct Snapshot {
    pub path: PathBuf,
    pub bytes: u64,
    pub manifest: Manifest,
    pub(super) parts: BTreeMap<Part, Extent>,
    file: File,
}

impl Snapshot {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).at("read", path)?;
        let bytes = file.metadata().at("read", path)?.len();
        let mut header = Header::default();
        if file.read_exact_at(header.as_mut_bytes(), 0).is_err() || header.magic != MAGIC {
            return Err(damaged(path, "it does not begin as a snapshot does"));
        }
        FORMAT.check_version(path, header.version.get().into())?;
        let offset = header.index_offset.get();
        let extent = Extent {
            offset,
            bytes: bytes.saturating_sub(offset).min(MAX_INDEX_BYTES),
            crc32: header.index_crc32.get(),
        };
        let index = read(&file, extent, |json| Ok(serde_json::from_reader(json)?));
        let unreadable = || damaged(path, "it is cut short, or its index fails its checksum");
        let index = index.at("read", path)?.ok_or_else(unreadable)?;
        let Index { manifest, parts } = index.map_err(|cause| damaged(path, cause))?;
        Ok(Self {
            path: path.into(),
            bytes,
            manifest,
            parts,
            file,
        })
    }

    /// Reads a part with `take`, whose result counts only if the part's checksum then holds.
    pub(crate) fn part<T>(
        &self,
        part: Part,
        take: impl FnOnce(&mut dyn BufRead) -> io::Result<T>,
    ) -> Result<T, Error> {
        let flaw = |flaw| self.damaged(format!("its {part:?} part {flaw}").to_lowercase());
        let extent = self.parts.get(&part).ok_or_else(|| flaw("is missing"))?;
        let taken = read(&self.file, *extent, take).at("read", &self.path)?;
        taken
            .ok_or_else(|| flaw("fails its checksum"))?
            .map_err(|cause| self.refused(&cause))
    }

    pub fn verify(&self) -> Result<(), Error> {
        self.parts
            .keys()
            .try_for_each(|&part| self.part(part, |_| Ok(())))
    }

    /// Fails unless its state, if it has one, was saved under these conditions.
    pub fn check(&self, now: &Conditions) -> Result<(), Error> {
        let saved = self.manifest.state.iter();
        let differences = saved.flat_map(|saved| saved.conditions.differences(now));
        self.check_none(differences.collect())
    }

    /// Fails if there are `differences`.
    pub fn check_none(&self, differences: Vec<String>) -> Result<(), Error> {
        if differences.is_empty() {
            return Ok(());
        }
        Err(Error::Mismatch {
            path: self.path.clone(),
            differences,
        })
    }

    pub fn damaged(&self, cause: impl ToString) -> Error {
        damaged(&self.path, cause)
    }

    pub(crate) fn refused(&self, cause: &impl ToString) -> Error {
        Error::Refused {
            path: self.path.clone(),
            cause: cause.to_string(),
        }
    }
}

fn damaged(path: &Path, cause: impl ToString) -> Error {
    FORMAT.damaged(path, cause).into()
}

/// Reads an extent with `take`. Returns the result of `take`, or `None` if the checksum fails.
fn read<T>(
    file: &File,
    extent: Extent,
    take: impl FnOnce(&mut dyn BufRead) -> io::Result<T>,
) -> io::Result<Option<io::Result<T>>> {
    let mut checked = ChecksumReader {
        file,
        offset: extent.offset,
        sum: crc32fast::Hasher::new(),
    };
    let mut reader = BufReader::with_capacity(BUFFER, checked.by_ref().take(extent.bytes));
    let taken = take(&mut reader);
    io::copy(&mut reader, &mut io::sink())?;
    let is_whole = extent.bytes > 0 && checked.offset - extent.offset == extent.bytes;
    Ok((is_whole && checked.sum.finalize() == extent.crc32).then_some(taken))
}

/// A reader that computes a checksum. Several readers may read one file at once.
struct ChecksumReader<'a> {
    file: &'a File,
    offset: u64,
    sum: crc32fast::Hasher,
}

impl Read for ChecksumReader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(bytes, self.offset)?;
        self.sum.update(&bytes[..count]);
        self.offset += count as u64;
        Ok(count)
    }
}
