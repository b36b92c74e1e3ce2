//! The link's frames.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Error;

/// The most data in a frame. Linux writes no more to a virtio-serial port at once.
pub const MAX_DATA: usize = 32 << 10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    stream: u64,
    kind: u32,
    bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Frame<'a> {
    Open,
    Data(&'a [u8]),
    /// This many bytes have been passed on, so that as many more may be sent.
    Credit(usize),
    /// Ends both directions, after any earlier data.
    Close,
}

impl<'a> Frame<'a> {
    pub fn encode(self, stream: u64, out: &mut Vec<u8>) {
        let (kind, bytes, data): (_, _, &[u8]) = match self {
            Self::Open => (1, 0, &[]),
            Self::Data(data) => (2, data.len(), data),
            Self::Credit(bytes) => (3, bytes, &[]),
            Self::Close => (4, 0, &[]),
        };
        let bytes = bytes
            .try_into()
            .expect("a frame is no larger than a window");
        out.extend_from_slice(
            Header {
                stream,
                kind,
                bytes,
            }
            .as_bytes(),
        );
        out.extend_from_slice(data);
    }

    /// Takes a frame and its stream's number off the front of `input`, if a whole one is there.
    pub fn decode(input: &mut &'a [u8]) -> Result<Option<(u64, Self)>, Error> {
        let Ok((header, mut rest)) = Header::read_from_prefix(input) else {
            return Ok(None);
        };
        let bytes = header.bytes as usize;
        let frame = match header.kind {
            1 => Self::Open,
            2 if bytes > MAX_DATA => return Err(Error::Protocol("a frame is too long")),
            2 => match rest.split_off(..bytes) {
                Some(data) => Self::Data(data),
                None => return Ok(None),
            },
            3 => Self::Credit(bytes),
            4 => Self::Close,
            _ => return Err(Error::Protocol("a frame is of no known kind")),
        };
        *input = rest;
        Ok(Some((header.stream, frame)))
    }
}
