//! Parses a header, trusting no count or length in it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::Path;

use super::value::Element;
use super::{
    ErrorKind, Header, MAGIC, MAX_DIMS, MAX_HEADER_BYTES, MAX_KEYS, MAX_NAME_BYTES, MAX_STRINGS,
    MAX_TENSORS, Metadata, TensorInfo, TensorType, Value, alignment, identify,
};

pub(super) fn file(path: &Path) -> Result<Header, ErrorKind> {
    // Check the type before opening, which would block on a FIFO.
    let status = fs::metadata(path).map_err(ErrorKind::Unreadable)?;
    if status.is_dir() {
        return Err(ErrorKind::Folder);
    }
    if !status.is_file() {
        return Err(ErrorKind::Special);
    }
    let file = File::open(path).map_err(ErrorKind::Unreadable)?;
    stream(BufReader::with_capacity(1 << 16, file), status.len())
}

/// Parses the start of a file that is `length` bytes long.
pub(super) fn stream(mut input: impl Read, length: u64) -> Result<Header, ErrorKind> {
    let mut start = Vec::new();
    let mut sample = input.by_ref().take(identify::SAMPLE_BYTES);
    sample
        .read_to_end(&mut start)
        .map_err(ErrorKind::Unreadable)?;
    let Some(rest) = start.strip_prefix(&MAGIC) else {
        return Err(identify::not_gguf(&start));
    };
    header(&mut Reader {
        input: &mut rest.chain(input),
        position: MAGIC.len() as u64,
        length,
        strings: 0,
    })
}

fn header(reader: &mut Reader) -> Result<Header, ErrorKind> {
    let version = u32::decode(reader)?;
    if !matches!(version, 2 | 3) {
        return Err(ErrorKind::Version(version));
    }
    let tensor_count = at_most(MAX_TENSORS, "tensors", u64::decode(reader)?)?;
    let key_count = at_most(MAX_KEYS, "metadata keys", u64::decode(reader)?)?;

    let metadata = metadata(reader, key_count)?;
    let alignment = alignment(&metadata).ok_or_else(|| ErrorKind::Key {
        key: "general.alignment".into(),
        reason: "is not a 32-bit power of two",
    })?;

    let mut tensors = (0..tensor_count)
        .map(|_| tensor(reader))
        .collect::<Result<Vec<_>, _>>()?;
    let data_offset = reader.position.next_multiple_of(alignment);
    let needed = resolve_offsets(&mut tensors, data_offset, alignment)?;
    if needed > reader.length {
        let length = reader.length;
        return Err(ErrorKind::Truncated { length, needed });
    }
    Ok(Header {
        metadata,
        tensors,
        data_offset,
    })
}

fn metadata(reader: &mut Reader, count: u64) -> Result<Metadata, ErrorKind> {
    let mut metadata = Metadata::new();
    for _ in 0..count {
        let key = reader.name()?;
        if metadata.contains_key(&key) {
            let reason = "appears twice";
            return Err(ErrorKind::Key { key, reason });
        }
        let Some(value) = Value::decode(reader)? else {
            let reason = "has an unknown type";
            return Err(ErrorKind::Key { key, reason });
        };
        metadata.insert(key, value);
    }
    Ok(metadata)
}

/// Reads one tensor's description. Its offset is still relative to the start of the data.
fn tensor(reader: &mut Reader) -> Result<TensorInfo, ErrorKind> {
    let name = reader.name()?;
    let rank = at_most(
        MAX_DIMS,
        "dimensions in a tensor",
        u32::decode(reader)?.into(),
    )?;
    let dims = (0..rank)
        .map(|_| u64::decode(reader))
        .collect::<Result<Vec<_>, _>>()?;
    let id = u32::decode(reader)?;
    let offset = u64::decode(reader)?;

    let Some(tensor_type) = TensorType::from_id(id) else {
        return Err(ErrorKind::TensorType { name, id });
    };
    let Some(bytes) = tensor_type.bytes(&dims) else {
        let reason = "has a shape that its type cannot have";
        return Err(ErrorKind::Tensor { name, reason });
    };
    Ok(TensorInfo {
        name,
        dims,
        ggml_type: id,
        offset,
        bytes,
    })
}

/// Makes the offsets absolute, and returns where the last tensor ends.
///
/// As in ggml, each tensor must follow the one before it, so no two overlap.
fn resolve_offsets(
    tensors: &mut [TensorInfo],
    data_offset: u64,
    alignment: u64,
) -> Result<u64, ErrorKind> {
    let mut names = HashSet::new();
    let mut end = None;
    for tensor in tensors {
        let invalid = |reason| ErrorKind::Tensor {
            name: tensor.name.clone(),
            reason,
        };
        if !names.insert(&tensor.name) {
            return Err(invalid("appears twice"));
        }
        let expected = end
            .unwrap_or(data_offset)
            .checked_next_multiple_of(alignment);
        tensor.offset = data_offset
            .checked_add(tensor.offset)
            .filter(|&offset| Some(offset) == expected)
            .ok_or_else(|| invalid("does not follow the one before it"))?;
        let tensor_end = tensor.offset.checked_add(tensor.bytes);
        end = Some(tensor_end.ok_or_else(|| invalid("is larger than any file"))?);
    }
    Ok(end.unwrap_or(0))
}

fn at_most(limit: u64, what: &'static str, found: u64) -> Result<u64, ErrorKind> {
    if found > limit {
        return Err(ErrorKind::Limit { what, found, limit });
    }
    Ok(found)
}

/// A reader of the header's bytes that never passes the file's end or the limits.
pub(super) struct Reader<'a> {
    input: &'a mut dyn Read,
    position: u64,
    length: u64,
    strings: u64,
}

impl Reader<'_> {
    /// Checks that `bytes` more could be read.
    pub(super) fn expect(&self, bytes: u64) -> Result<(), ErrorKind> {
        let needed = self.position.saturating_add(bytes);
        at_most(MAX_HEADER_BYTES, "bytes of header", needed)?;
        if needed > self.length {
            let length = self.length;
            return Err(ErrorKind::Truncated { length, needed });
        }
        Ok(())
    }

    /// Counts an array's strings against the limit.
    pub(super) fn expect_strings(&mut self, count: u64) -> Result<(), ErrorKind> {
        self.strings = at_most(MAX_STRINGS, "strings", self.strings.saturating_add(count))?;
        Ok(())
    }

    pub(super) fn bytes<const N: usize>(&mut self) -> Result<[u8; N], ErrorKind> {
        let mut bytes = [0; N];
        self.expect(N as u64)?;
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn text(&mut self, length: u64) -> Result<String, ErrorKind> {
        self.expect(length)?;
        let mut bytes = vec![0; usize::try_from(length).expect("it fits in a header")];
        self.fill(&mut bytes)?;
        // Some vocabularies hold tokens that are only part of a character.
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn name(&mut self) -> Result<String, ErrorKind> {
        let length = at_most(MAX_NAME_BYTES, "bytes in a name", u64::decode(self)?)?;
        self.text(length)
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<(), ErrorKind> {
        self.position += buffer.len() as u64;
        self.input.read_exact(buffer).map_err(ErrorKind::Unreadable)
    }
}
