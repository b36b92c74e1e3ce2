//! A GPU's memory, which the host reaches only by copies.
//!
//! Copies and graphs go to one stream, in order, and return at once. Bytes in transit lie in a
//! pinned staging buffer, from which the GPU fetches them by itself.

mod driver;
mod ggml;
mod stream;

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;

use self::stream::Allocation;
pub use self::stream::{GpuSpan, Stream};
use crate::Error;
use crate::backend::GgmlBuffer;

/// The staging buffer's size: twice the longest message, so that a token never waits for room.
const STAGING: usize = 16 << 20;

/// Padding after each buffer, as kernels read up to 512 elements past a quantised row.
const SLACK: usize = 4096;

#[derive(Debug)]
pub struct Gpu {
    staging: Box<dyn Allocation>,
    /// How much of `staging` the stream may still be using.
    staged: usize,
    /// Recent writes and their staging offsets. Only a later entry can have changed their bytes.
    written: Vec<(GpuSpan, usize)>,
    /// The buffer for tensors without elements, as the back end looks at every operand's buffer.
    placeholder: GpuMemory,
    pub stream: Rc<dyn Stream>,
}

/// Zeroed memory on the GPU. Its owner calls [`Gpu::finish`] before dropping it.
#[derive(Debug)]
pub struct GpuMemory {
    allocation: Box<dyn Allocation>,
    len: usize,
}

impl GpuMemory {
    fn new(stream: &dyn Stream, len: usize) -> Option<Self> {
        let allocation = stream.allocate(len.checked_add(SLACK)?)?;
        Some(Self { allocation, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn base(&self) -> *mut u8 {
        self.allocation.base()
    }

    pub fn record(&self) -> Option<&GgmlBuffer> {
        self.allocation.record()
    }

    pub fn span(&self, range: Range<usize>) -> GpuSpan {
        let whole = GpuSpan {
            record: self.record().map(GgmlBuffer::raw),
            start: self.base(),
            len: self.len,
        };
        whole.part(range)
    }
}

impl Gpu {
    pub fn new(stream: Rc<dyn Stream>) -> Result<Self, Error> {
        Ok(Self {
            staging: stream.allocate_pinned(STAGING).ok_or(Error::GpuFull)?,
            staged: 0,
            written: Vec::new(),
            placeholder: GpuMemory::new(&*stream, 0).ok_or(Error::GpuFull)?,
            stream,
        })
    }

    pub fn allocate(&self, len: usize) -> Option<GpuMemory> {
        GpuMemory::new(&*self.stream, len)
    }

    pub fn placeholder(&self) -> Option<&GgmlBuffer> {
        self.placeholder.record()
    }

    pub fn finish(&mut self) {
        self.stream.finish();
        self.staged = 0;
        self.forget_writes();
    }

    /// Forgets the staged writes. Call this when sending a graph, which may write anywhere.
    pub fn forget_writes(&mut self) {
        self.written.clear();
    }

    /// Reserves part of the staging buffer, and returns its offset.
    fn stage(&mut self, len: usize) -> usize {
        if self.staged + len > STAGING {
            self.finish();
        }
        let start = self.staged;
        self.staged = (start + len).next_multiple_of(64);
        start
    }

    fn staged(&self, start: usize, len: usize) -> *mut [u8] {
        assert!(start + len <= STAGING);
        std::ptr::slice_from_raw_parts_mut(self.staging.base().wrapping_add(start), len)
    }

    pub fn write(&mut self, to: GpuSpan, bytes: &[u8]) {
        // Small chunks let the GPU fetch one while we stage the next.
        const CHUNK: usize = STAGING / 8;
        for (at, chunk) in (0..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            let (to, start) = (to.part(at..at + chunk.len()), self.stage(chunk.len()));
            let staged = self.staged(start, chunk.len());
            // SAFETY: nothing else uses that part until the stream has finished, and `to` is as long.
            unsafe {
                (*staged).copy_from_slice(chunk);
                self.stream.upload(to, staged.cast());
            }
            self.written.push((to, start));
        }
    }

    /// Reads a span. Waits for the GPU, unless the bytes were just written and are still staged.
    pub fn read(&mut self, from: GpuSpan) -> Cow<'_, [u8]> {
        if from.len > STAGING {
            let mut bytes = Vec::new();
            for at in (0..from.len).step_by(STAGING) {
                bytes.extend_from_slice(&self.read(from.part(at..from.len.min(at + STAGING))));
            }
            return bytes.into();
        }
        let start = self.just_written(from).unwrap_or_else(|| {
            let start = self.stage(from.len);
            // SAFETY: nothing else uses that part of the staging buffer, which is as long as `from`.
            unsafe { (self.stream).download(self.staged(start, from.len).cast(), from) };
            self.finish();
            start
        });
        // SAFETY: the stream is not writing there, and will not while we are borrowed.
        Cow::Borrowed(unsafe { &*self.staged(start, from.len) })
    }

    fn just_written(&self, span: GpuSpan) -> Option<usize> {
        let wanted = span.addresses();
        let (last, start) = self
            .written
            .iter()
            .map(|&(written, start)| (written.addresses(), start))
            .rfind(|(written, _)| written.start < wanted.end && wanted.start < written.end)?;
        (last.start <= wanted.start && wanted.end <= last.end)
            .then(|| start + (wanted.start - last.start))
    }

    pub fn fill(&mut self, to: GpuSpan, value: u8) {
        self.forget_writes();
        self.stream.fill(to, value);
    }

    pub fn copy(&mut self, from: GpuSpan, to: GpuSpan) {
        assert_eq!(from.len, to.len);
        self.forget_writes();
        let are_apart = from.start.addr().abs_diff(to.start.addr()) >= to.len;
        if !(are_apart && self.stream.copy(from, to)) {
            let bytes = self.read(from).into_owned();
            self.write(to, &bytes);
        }
    }
}
