//! The interface to a GPU's memory and its queue of work.

use std::fmt::Debug;
use std::ops::Range;

use ggml_sys::backend::Buffer;
use wire::message::MemoryInfo;

use crate::backend::GgmlBuffer;

/// Work that is sent to a stream runs in order, and in the background. A fault of the GPU ends the process.
pub trait Stream: Debug {
    fn description(&self) -> String;

    fn memory(&self) -> MemoryInfo;

    /// Zeroed memory on the GPU.
    fn allocate(&self, len: usize) -> Option<Box<dyn Allocation>>;

    /// Memory of the host that the GPU reaches by itself.
    fn allocate_pinned(&self, len: usize) -> Option<Box<dyn Allocation>>;

    /// # Safety
    /// `from` must be as many pinned bytes, which stay as they are until the stream has finished.
    unsafe fn upload(&self, to: GpuSpan, from: *const u8);

    /// # Safety
    /// `to` must be as many pinned bytes, which nothing else uses until the stream has finished.
    unsafe fn download(&self, to: *mut u8, from: GpuSpan);

    /// Copies between spans that are equally long and do not overlap. False if it cannot.
    fn copy(&self, from: GpuSpan, to: GpuSpan) -> bool;

    fn fill(&self, to: GpuSpan, value: u8);

    /// Waits for all that has been sent.
    fn finish(&self);
}

pub trait Allocation: Debug {
    /// For the GPU's own memory, an address that the host cannot dereference.
    fn base(&self) -> *mut u8;

    /// ggml's record, if ggml made the allocation.
    fn record(&self) -> Option<&GgmlBuffer>;
}

/// A byte range inside an [`Allocation`], which must outlive the span.
#[derive(Clone, Copy, Debug)]
pub struct GpuSpan {
    pub(super) record: Option<*mut Buffer>,
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

impl GpuSpan {
    pub(super) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self {
            start: self.start.wrapping_add(range.start),
            len: range.len(),
            ..self
        }
    }

    pub(super) fn addresses(self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }
}
