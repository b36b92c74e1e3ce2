//! Byte ranges in device memory.

use wire::message::{self, Handle};

use crate::Rule;

/// What the checker needs to know of a buffer.
#[derive(Clone, Copy, Debug)]
pub struct BufferInfo {
    pub size: u64,
    pub writable: bool,
    /// The offset of the buffer's first byte in its page. Not 0 only for a range of a file.
    pub page_offset: u64,
}

/// A byte range that lies inside a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Extent {
    pub buffer: Handle,
    pub offset: u64,
    pub size: u64,
}

impl Extent {
    /// Checks `size` bytes at `address`, in the buffer that its handle names, if any.
    pub fn check(
        address: message::Address,
        size: u64,
        buffer: Option<BufferInfo>,
        write: bool,
    ) -> Result<Self, Rule> {
        let message::Address {
            buffer: handle,
            offset,
        } = address;
        let buffer = buffer.ok_or(Rule::Handle(handle.0))?;
        if offset.checked_add(size).is_none_or(|end| end > buffer.size) {
            return Err(Rule::Extent {
                offset,
                size,
                buffer: buffer.size,
            });
        }
        if write && !buffer.writable {
            return Err(Rule::ReadOnly);
        }
        Ok(Self {
            buffer: handle,
            offset,
            size,
        })
    }

    /// The bytes of `self` from `start` on, up to `most` of them. `None` if there are none.
    pub fn part(&self, start: u64, most: u64) -> Option<Self> {
        (start < self.size).then(|| Self {
            offset: self.offset + start,
            size: most.min(self.size - start),
            ..*self
        })
    }

    /// Both extents as one, if they overlap or touch.
    pub fn union(&self, other: &Self) -> Option<Self> {
        let (offset, end) = (self.offset.min(other.offset), self.end().max(other.end()));
        (self.buffer == other.buffer && end - offset <= self.size + other.size).then(|| Self {
            offset,
            size: end - offset,
            ..*self
        })
    }

    pub fn address(&self) -> message::Address {
        message::Address {
            buffer: self.buffer,
            offset: self.offset,
        }
    }

    pub fn end(&self) -> u64 {
        self.offset + self.size
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.buffer == other.buffer && self.offset <= other.offset && other.end() <= self.end()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer && self.offset < other.end() && other.offset < self.end()
    }
}
