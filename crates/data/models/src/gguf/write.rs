//! Writes a GGUF in one pass, so that no tensor has to fit in memory.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use super::value::Element;
use super::{MAGIC, MAX_DIMS, Metadata, TensorType, alignment};

const VERSION: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub name: String,
    /// The dimensions in ggml's order: the length of a row comes first.
    pub dims: Vec<u64>,
    pub tensor_type: TensorType,
}

/// A GGUF writer. It takes the tensors' data in order, in chunks of any size, and adds padding.
#[derive(Debug)]
pub struct Writer<W> {
    out: W,
    alignment: u64,
    position: u64,
    /// The bytes that each unfinished tensor still lacks.
    pending: VecDeque<u64>,
}

impl<W: Write> Writer<W> {
    /// Writes the header.
    pub fn new(mut out: W, metadata: &Metadata, tensors: &[TensorSpec]) -> io::Result<Self> {
        let alignment = alignment(metadata).ok_or_else(|| invalid("the alignment is invalid"))?;
        let mut header = MAGIC.to_vec();
        VERSION.encode(&mut header);
        (tensors.len() as u64).encode(&mut header);
        (metadata.len() as u64).encode(&mut header);
        for (key, value) in metadata {
            key.encode(&mut header);
            value.encode(&mut header);
        }

        let mut pending = VecDeque::new();
        let mut offset = 0_u64;
        for tensor in tensors {
            let bad_shape = || invalid(&format!("the shape of {:?} is invalid", tensor.name));
            let bytes = tensor.encode(offset, &mut header).ok_or_else(bad_shape)?;
            offset = offset
                .checked_add(bytes)
                .and_then(|end| end.checked_next_multiple_of(alignment))
                .ok_or_else(bad_shape)?;
            pending.push_back(bytes);
        }
        pending.retain(|&bytes| bytes > 0);

        out.write_all(&header)?;
        let mut writer = Self {
            out,
            alignment,
            position: header.len() as u64,
            pending,
        };
        writer.pad()?;
        Ok(writer)
    }

    /// Writes the next chunk of the current tensor. A chunk cannot span two tensors.
    pub fn append(&mut self, data: &[u8]) -> io::Result<()> {
        let length = data.len() as u64;
        let lacking = self.pending.front_mut().filter(|left| **left >= length);
        let lacking = lacking.ok_or_else(|| invalid("there is more data than the tensor holds"))?;
        self.out.write_all(data)?;
        self.position += length;
        *lacking -= length;
        if *lacking == 0 {
            self.pending.pop_front();
            self.pad()?;
        }
        Ok(())
    }

    /// Checks that every tensor is complete, and flushes.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.pending.is_empty() {
            return Err(invalid("a tensor lacks data"));
        }
        self.out.flush()?;
        Ok(self.out)
    }

    fn pad(&mut self) -> io::Result<()> {
        let padding = self.position.next_multiple_of(self.alignment) - self.position;
        self.position += io::copy(&mut io::repeat(0).take(padding), &mut self.out)?;
        Ok(())
    }
}

impl TensorSpec {
    /// Adds the description to a header and returns the tensor's size, if its shape is valid.
    fn encode(&self, offset: u64, header: &mut Vec<u8>) -> Option<u64> {
        let rank = u32::try_from(self.dims.len()).ok();
        self.name.encode(header);
        rank.filter(|&rank| u64::from(rank) <= MAX_DIMS)?
            .encode(header);
        self.dims.iter().for_each(|dim| dim.encode(header));
        self.tensor_type.id.encode(header);
        offset.encode(header);
        self.tensor_type.bytes(&self.dims)
    }
}

fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
