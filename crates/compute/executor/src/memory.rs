//! One VM's buffers. Every address that its commands or its steps reach comes from here.

use std::ops::Range;

use lower::Mismatch;
use lower::model::need;

use crate::Error;
use crate::hardware::{Buffer, Hardware};
use crate::protocol::{MAX_BUFFERS, Span};

const MAX_BUFFER_BYTES: usize = 1 << 40;
const UNKNOWN: Mismatch = Mismatch("a buffer that the VM does not have");

#[derive(Debug)]
pub struct Memory {
    buffers: [Option<Box<dyn Buffer>>; MAX_BUFFERS],
    quota: u64,
}

impl Memory {
    pub fn new(quota: u64) -> Self {
        Self {
            buffers: Default::default(),
            quota,
        }
    }

    /// Returns the new buffer's number, or `None` if there is no room.
    pub fn allocate(
        &mut self,
        hardware: &dyn Hardware,
        size: usize,
    ) -> Result<Option<usize>, Error> {
        let held: usize = self.buffers.iter().flatten().map(|it| it.size()).sum();
        let fits = size <= MAX_BUFFER_BYTES && (held + size) as u64 <= self.quota;
        let Some(number) = self
            .buffers
            .iter()
            .position(Option::is_none)
            .filter(|_| fits)
        else {
            return Ok(None);
        };
        self.buffers[number] = hardware.allocate(size)?;
        Ok(self.buffers[number].as_ref().map(|_| number))
    }

    pub fn free(&mut self, number: usize) -> Result<(), Mismatch> {
        let buffer = self.buffers.get_mut(number).and_then(Option::take);
        buffer.map(drop).ok_or(UNKNOWN)
    }

    pub fn buffer(&mut self, number: usize) -> Result<&mut Box<dyn Buffer>, Mismatch> {
        self.buffers
            .get_mut(number)
            .and_then(Option::as_mut)
            .ok_or(UNKNOWN)
    }

    pub fn addresses(&mut self, number: usize) -> Result<Range<u64>, Mismatch> {
        let buffer = self.buffer(number)?;
        let start = buffer.base().expose_provenance() as u64;
        Ok(start..start + buffer.size() as u64)
    }

    /// The address of a span's first byte, on the hardware.
    pub fn locate(&mut self, span: Span) -> Result<*mut u8, Mismatch> {
        let (buffer, end) = (self.buffer(span.buffer)?, span.offset.checked_add(span.len));
        need(
            end.is_some_and(|end| end <= buffer.size()),
            "a span that is outside its buffer",
        )?;
        Ok(buffer.base().wrapping_add(span.offset))
    }
}
