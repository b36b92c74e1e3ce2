//! Reads safetensors files: a length, a JSON header, then the data.
//!
//! The `safetensors` crate wants the whole file in memory or mapped, and mapping is unsafe.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use files::At;
use half::{bf16, f16};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Error;

pub(super) const MAX_HEADER_BYTES: usize = 16 << 20;
pub(super) const LENGTH_BYTES: usize = size_of::<u64>();

/// The tensors of all of a model's files, by name.
pub(super) struct Shards(pub(super) BTreeMap<String, Tensor>);

/// A tensor whose data lies within its file.
pub(super) struct Tensor {
    /// The dimensions, with the length of a row last.
    pub(super) shape: Vec<u64>,
    dtype: Dtype,
    offset: u64,
    shard: Rc<Shard>,
}

pub(super) struct Shard {
    pub(super) contents: Contents,
    pub(super) length: u64,
}

pub(super) enum Contents {
    File(File, PathBuf),
    /// The header of a file that has not been downloaded. What lies beyond it reads as zeros.
    Start(Vec<u8>),
}

#[derive(Clone, Copy)]
enum Dtype {
    F32,
    F16,
    Bf16,
}

#[derive(Deserialize)]
struct HeaderEntry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

impl Shards {
    /// Reads the headers. Each file comes with its name for error messages.
    pub(super) fn open(files: &[(String, PathBuf)]) -> Result<Self, Error> {
        let open = |(name, path): &(String, PathBuf)| Ok((name.clone(), Shard::open(path)?));
        Self::read(files.iter().map(open))
    }

    pub(super) fn read(
        files: impl Iterator<Item = Result<(String, Shard), Error>>,
    ) -> Result<Self, Error> {
        let mut tensors = BTreeMap::new();
        for file in files {
            let (file_name, shard) = file?;
            let invalid = |cause| Error::invalid(&file_name, cause);
            let shard = Rc::new(shard);
            let header = shard.header(&file_name)?;
            let data_offset = (LENGTH_BYTES + header.len()) as u64;
            let mut entries: BTreeMap<String, &RawValue> =
                serde_json::from_slice(&header).map_err(invalid)?;
            // Old encoders store the numbers of their positions, which are no weights.
            entries.retain(|name, _| name != "__metadata__" && !name.ends_with(".position_ids"));
            for (name, entry) in entries {
                let entry = serde_json::from_str(entry.get()).map_err(invalid)?;
                let tensor = Tensor::new(entry, &shard, data_offset)
                    .map_err(|reason| Error::tensor(&name, reason))?;
                if tensors.insert(name.clone(), tensor).is_some() {
                    return Err(Error::tensor(&name, "is in two files"));
                }
            }
        }
        Ok(Self(tensors))
    }
}

impl Shard {
    fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).at("read", path)?;
        Ok(Self {
            length: file.metadata().at("read", path)?.len(),
            contents: Contents::File(file, path.to_owned()),
        })
    }

    fn header(&self, file_name: &str) -> Result<Vec<u8>, Error> {
        let no_header = || Error::invalid(file_name, "it has no safetensors header");
        let remaining = self
            .length
            .checked_sub(LENGTH_BYTES as u64)
            .ok_or_else(no_header)?;
        let mut length = [0; LENGTH_BYTES];
        self.read(&mut length, 0)?;
        let length = usize::try_from(u64::from_le_bytes(length))
            .ok()
            .filter(|&length| length <= MAX_HEADER_BYTES && length as u64 <= remaining)
            .ok_or_else(no_header)?;
        let mut header = vec![0; length];
        self.read(&mut header, LENGTH_BYTES as u64)?;
        Ok(header)
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> Result<(), Error> {
        match &self.contents {
            Contents::File(file, path) => file.read_exact_at(buffer, offset).at("read", path)?,
            Contents::Start(bytes) => {
                let rest = usize::try_from(offset).ok().and_then(|at| bytes.get(at..));
                let mut rest = rest.unwrap_or_default().iter().copied();
                buffer.fill_with(|| rest.next().unwrap_or(0));
            }
        }
        Ok(())
    }
}

impl Tensor {
    /// Validates a header entry. The error says what is wrong with it.
    fn new(entry: HeaderEntry, shard: &Rc<Shard>, data_offset: u64) -> Result<Self, String> {
        let dtype = match entry.dtype.as_str() {
            "F32" => Dtype::F32,
            "F16" => Dtype::F16,
            "BF16" => Dtype::Bf16,
            other => return Err(format!("has the type {other:?}, not F32, F16 or BF16")),
        };
        let (start, end) = entry.data_offsets;
        let mut dims = entry.shape.iter().copied();
        let bytes = dims.try_fold(dtype.bytes() as u64, u64::checked_mul);
        if bytes.and_then(|bytes| start.checked_add(bytes)) != Some(end) {
            return Err("has a size that does not fit its shape".into());
        }
        if end > shard.length - data_offset {
            return Err("lies past the end of its file".into());
        }
        Ok(Self {
            shape: entry.shape,
            dtype,
            offset: data_offset + start,
            shard: Rc::clone(shard),
        })
    }

    /// Reads the row with this index, for rows as long as `values`.
    pub(super) fn read_row(&self, index: u64, values: &mut [f32]) -> Result<(), Error> {
        let mut bytes = vec![0; values.len() * self.dtype.bytes()];
        let offset = self.offset + index * bytes.len() as u64;
        self.shard.read(&mut bytes, offset)?;
        match self.dtype {
            Dtype::F32 => decode(&bytes, values, f32::from_le_bytes),
            Dtype::F16 => decode(&bytes, values, |raw| f16::from_le_bytes(raw).to_f32()),
            Dtype::Bf16 => decode(&bytes, values, |raw| bf16::from_le_bytes(raw).to_f32()),
        }
        Ok(())
    }
}

impl Dtype {
    fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

fn decode<const N: usize>(bytes: &[u8], values: &mut [f32], one: impl Fn([u8; N]) -> f32) {
    for (value, raw) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = one(*raw);
    }
}
