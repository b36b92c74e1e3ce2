//! The header that a conversion would write, from the headers of a checkpoint's files alone.

use super::safetensors::{Contents, LENGTH_BYTES, MAX_HEADER_BYTES, Shard, Shards};
use super::{Conversion, Error, tensor};
use crate::gguf::{Header, Writer};

/// The start of a safetensors file that has not been downloaded.
#[derive(Debug)]
pub(crate) struct ShardHeader {
    pub(crate) name: String,
    pub(crate) start: Vec<u8>,
    pub(crate) file_bytes: u64,
}

impl ShardHeader {
    /// How long `start` must be to hold the whole header. Zero if it begins no valid one.
    pub(crate) fn wanted_bytes(&self) -> u64 {
        let length = self.start.first_chunk().copied().map(u64::from_le_bytes);
        let length = length.filter(|&length| length <= MAX_HEADER_BYTES as u64);
        length.map_or(0, |length| LENGTH_BYTES as u64 + length)
    }
}

impl Conversion {
    /// The header of the GGUF that [`run`](Self::run) would write.
    pub(crate) fn header(&self, shards: Vec<ShardHeader>) -> Result<Header, Error> {
        let shard = |it: ShardHeader| {
            let (contents, length) = (Contents::Start(it.start), it.file_bytes);
            Ok((it.name, Shard { contents, length }))
        };
        let shards = Shards::read(shards.into_iter().map(shard))?;
        let tensors = self.tensors(&shards)?;
        let specs: Vec<_> = tensors.iter().map(tensor::Tensor::spec).collect();
        let invalid = |cause: String| Error::invalid("GGUF", cause);
        let mut bytes = Vec::new();
        Writer::new(&mut bytes, &self.metadata, &specs).map_err(|it| invalid(it.to_string()))?;
        Header::parse(&bytes[..], u64::MAX).map_err(|kind| invalid(format!("it {kind}")))
    }
}
