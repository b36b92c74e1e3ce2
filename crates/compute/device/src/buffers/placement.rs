//! Moves buffers between the device and its executor.
//!
//! A new buffer is the executor's, as a KV cache must be. One that is given a usage comes to the device. From
//! then on a buffer lies where it was last needed, so that the device can run a graph that the executor cannot.

use std::ops::Range;

use check::to_usize;
use executor::protocol::Span;
use wire::message::{Address, Handle};
use wire::sparse;

use super::{Allocation, Buffers};
use crate::error::{AllocError, Error};

/// The bytes that are copied at once.
const CHUNK: usize = 4 << 20;

impl Buffers {
    /// How often a buffer has left the device's memory. What was bound to buffers before then is stale.
    pub fn moves(&self) -> u64 {
        self.moves
    }

    pub fn in_executor(&self) -> impl Iterator<Item = Handle> {
        let handles = self.table.keys().copied();
        handles.filter(|&it| self.is_in_executor(it))
    }

    fn is_in_executor(&self, handle: Handle) -> bool {
        self.remote.as_ref().is_some_and(|it| it.is_executor)
            && matches!(self.table[&handle].allocation, Allocation::Remote(_))
    }

    /// # Panics
    /// If there is no such buffer.
    pub fn move_to_device(&mut self, handle: Handle) -> Result<(), Error> {
        if !self.is_in_executor(handle) {
            return Ok(());
        }
        let buffer = &self.table[&handle];
        let counted = if buffer.is_on_host() {
            buffer.size()
        } else {
            0
        };
        let allocation = self.allocate_here(buffer.size(), counted)?;
        self.replace(handle, allocation)
    }

    /// Returns the buffer, as the executor's commands name it.
    ///
    /// # Panics
    /// If there is no such buffer, or no executor.
    pub fn move_to_executor(&mut self, handle: Handle) -> Result<Span, Error> {
        let size = self.table[&handle].size();
        if !self.is_in_executor(handle) {
            let remote = self.remote.as_ref().expect("there is an executor");
            let memory = remote.allocate(to_usize(size));
            let memory = memory.ok_or(AllocError::remote(remote.resource, size))?;
            self.moves += 1;
            self.replace(handle, Allocation::Remote(memory))?;
        }
        let Allocation::Remote(memory) = &self.table[&handle].allocation else {
            unreachable!("it has been moved")
        };
        Ok(memory.whole().for_executor())
    }

    /// Gives a buffer another allocation, which is all zeros, and copies its bytes to that.
    fn replace(&mut self, handle: Handle, mut other: Allocation) -> Result<(), Error> {
        let chunks = |Range { start, end }| {
            (start..end)
                .step_by(CHUNK)
                .map(move |at: u64| (at, end.min(at + CHUNK as u64)))
        };
        let runs = self.touched(handle, 0..self.table[&handle].size());
        let swap = |buffers: &mut Self, other: &mut Allocation| {
            let buffer = buffers.table.get_mut(&handle).expect("it exists");
            std::mem::swap(&mut buffer.allocation, other);
        };
        for (offset, end) in runs.into_iter().flat_map(chunks) {
            let start = Address {
                buffer: handle,
                offset,
            };
            let bytes = self.read(start, end - offset)?.into_owned();
            swap(self, &mut other);
            let written = sparse::runs(&bytes)
                .try_for_each(|run| self.write(start.plus(run.start), &bytes[run]));
            swap(self, &mut other);
            written?;
        }
        swap(self, &mut other);
        self.table[&handle].apply_usage();
        drop(other);
        self.finish();
        Ok(())
    }
}
