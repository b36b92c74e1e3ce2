//! GGUF, the engine's model format: a header of metadata and tensor descriptions, then the data.
//!
//! The reader touches only the header, and its time and memory are bounded by the limits below.

mod error;
mod identify;
mod read;
mod shard;
#[cfg(test)]
mod tests;
mod types;
mod value;
mod write;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use serde::Serialize;

pub use error::{Error, ErrorKind};
pub use shard::{MAX_SHARDS, ShardName};
pub use types::TensorType;
pub use value::{Array, Value};
pub use write::{TensorSpec, Writer};

/// The limit on the bytes before the tensor data.
pub const MAX_HEADER_BYTES: u64 = 64 << 20;
pub const MAX_KEYS: u64 = 1 << 16;
pub const MAX_TENSORS: u64 = 1 << 16;
/// The limit on strings in all arrays together. Each costs more in memory than in the file.
pub const MAX_STRINGS: u64 = 1 << 21;
/// The limit on the length of a key or of a tensor's name.
pub const MAX_NAME_BYTES: u64 = 1 << 10;
/// The limit on a tensor's dimensions, as in ggml.
pub const MAX_DIMS: u64 = 4;

const MAGIC: [u8; 4] = *b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;

/// A header's keys and values. Bytes in a string that are not UTF-8 read as U+FFFD.
pub type Metadata = BTreeMap<String, Value>;

/// The header of a GGUF whose tensors all lie within the file.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
    /// Where the tensor data begins. A file without tensors may end before it.
    pub data_offset: u64,
}

/// One tensor's name, shape, type and position in the file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct TensorInfo {
    pub name: String,
    /// The dimensions in ggml's order: the length of a row comes first.
    pub dims: Vec<u64>,
    /// A value of `enum ggml_type` that [`TensorType::from_id`] knows.
    pub ggml_type: u32,
    /// The offset from the start of the file.
    pub offset: u64,
    pub bytes: u64,
}

impl Header {
    /// Reads and checks the header of the file at `path`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        read::file(path).map_err(|kind| Error {
            path: path.to_owned(),
            kind,
        })
    }

    /// Reads and checks the header at the start of `input`, which is `length` bytes long in all.
    pub fn parse(input: impl Read, length: u64) -> Result<Self, ErrorKind> {
        read::stream(input, length)
    }

    /// The model's family, such as `llama`. It is a short word that is safe to print.
    pub fn architecture(&self) -> Option<&str> {
        let name = self.metadata.get("general.architecture")?.as_str()?;
        let printable = name.bytes().all(|byte| byte.is_ascii_graphic());
        (printable && (1..=64).contains(&name.len())).then_some(name)
    }

    /// The quantisation that the file declares, such as `Q4_K_M`, else its largest tensor's type.
    pub fn quantization(&self) -> Option<&'static str> {
        let declared = self.number("general.file_type");
        declared.and_then(types::file_type_name).or_else(|| {
            let largest = self.tensors.iter().max_by_key(|tensor| tensor.bytes)?;
            Some(TensorType::from_id(largest.ggml_type)?.name)
        })
    }

    /// The context that the model was trained for, in tokens.
    pub fn context_length(&self) -> Option<u64> {
        self.hyperparameter("context_length")
    }

    pub fn vocab_size(&self) -> Option<u64> {
        match self.metadata.get("tokenizer.ggml.tokens") {
            Some(Value::Array(Array::String(tokens))) => Some(tokens.len() as u64),
            _ => self.hyperparameter("vocab_size"),
        }
    }

    /// The number of weights in all tensors.
    pub fn parameters(&self) -> u64 {
        let elements =
            |tensor: &TensorInfo| tensor.dims.iter().copied().fold(1, u64::saturating_mul);
        self.tensors
            .iter()
            .map(elements)
            .fold(0, u64::saturating_add)
    }

    /// The whole number under `ARCHITECTURE.key`, such as `block_count`.
    pub fn hyperparameter(&self, key: &str) -> Option<u64> {
        self.number(&format!("{}.{key}", self.architecture()?))
    }

    pub(crate) fn number(&self, key: &str) -> Option<u64> {
        self.metadata.get(key)?.as_u64()
    }
}

/// The alignment of each tensor in bytes. `None` if the metadata gives an invalid one.
fn alignment(metadata: &Metadata) -> Option<u64> {
    match metadata.get("general.alignment") {
        None => Some(DEFAULT_ALIGNMENT),
        Some(&Value::U32(bytes)) if bytes.is_power_of_two() => Some(bytes.into()),
        Some(_) => None,
    }
}
