//! A GPU's memory, which the host reaches only by copies.
//!
//! Copies and graphs go to one stream, in order, and return at once. Bytes in transit lie in a
//! pinned staging buffer, from which the GPU fetches them by itself.

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;

use ggml_sys::{Tensor, Type, backend as sys};

use crate::Error;
use crate::backend::{Backend, GgmlBuffer, call};

/// The staging buffer's size: twice the longest message, so that a token never waits for room.
const STAGING: usize = 16 << 20;

/// Padding after each buffer, as kernels read up to 512 elements past a quantised row.
const SLACK: usize = 4096;

#[derive(Debug)]
pub struct Gpu {
    staging: GgmlBuffer,
    /// How much of `staging` the stream may still be using.
    staged: usize,
    /// Recent writes and their staging offsets. Only a later entry can have changed their bytes.
    written: Vec<(GpuSpan, usize)>,
    /// The buffer for tensors without elements, as the back end looks at every operand's buffer.
    placeholder: GpuMemory,
    pub backend: Rc<Backend>,
}

/// Zeroed memory on the GPU. Its owner calls [`Gpu::finish`] before dropping it.
#[derive(Debug)]
pub struct GpuMemory {
    pub record: GgmlBuffer,
    len: usize,
}

/// A byte range inside a [`GpuMemory`], which must outlive the span.
#[derive(Clone, Copy, Debug)]
pub struct GpuSpan {
    buffer: *mut sys::Buffer,
    start: *mut u8,
    len: usize,
}

impl GpuMemory {
    pub fn new(backend: &Backend, len: usize) -> Option<Self> {
        let record = backend.allocate(len.checked_add(SLACK)?)?;
        // SAFETY: the buffer is alive.
        unsafe { call!(record.raw(), clear, 0) };
        Some(Self { record, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn span(&self, range: Range<usize>) -> GpuSpan {
        let whole = GpuSpan {
            buffer: self.record.raw(),
            start: self.record.base(),
            len: self.len,
        };
        whole.part(range)
    }
}

impl GpuSpan {
    fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self {
            start: self.start.wrapping_add(range.start),
            len: range.len(),
            ..self
        }
    }

    fn addresses(self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    /// The span as a tensor of bytes, since a back end copies only tensors.
    fn tensor(self) -> Tensor {
        let len = self.len as u64;
        Tensor {
            r#type: Type::I8 as u32,
            ne: [len, 1, 1, 1],
            nb: [1, len, len, len],
            buffer: self.buffer,
            data: self.start.cast(),
            ..Tensor::ZERO
        }
    }
}

impl Gpu {
    pub fn new(backend: Rc<Backend>) -> Result<Self, Error> {
        Ok(Self {
            staging: backend.allocate_pinned(STAGING).ok_or(Error::GpuFull)?,
            staged: 0,
            written: Vec::new(),
            placeholder: GpuMemory::new(&backend, 0).ok_or(Error::GpuFull)?,
            backend,
        })
    }

    pub fn placeholder(&self) -> &GgmlBuffer {
        &self.placeholder.record
    }

    pub fn finish(&mut self) {
        // SAFETY: the stream is alive.
        unsafe { call!(self.backend.stream, synchronize) };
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
                let (stream, data) = (self.backend.stream, staged.cast());
                call!(stream, set_tensor_async, &mut to.tensor(), data, 0, to.len);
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
            let (stream, data) = (self.backend.stream, self.staged(start, from.len).cast());
            // SAFETY: nothing else uses that part of the staging buffer, which is as long as `from`.
            unsafe { call!(stream, get_tensor_async, &from.tensor(), data, 0, from.len) };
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
        self.finish();
        // SAFETY: the span lies in its buffer, which is alive.
        unsafe { call!(to.buffer, memset_tensor, &mut to.tensor(), value, 0, to.len) }
    }

    pub fn copy(&mut self, from: GpuSpan, to: GpuSpan) {
        assert_eq!(from.len, to.len);
        self.forget_writes();
        let stream = self.backend.stream;
        let apart = from.start.addr().abs_diff(to.start.addr()) >= to.len;
        // SAFETY: both spans lie in buffers that are alive, are equally long, and do not overlap.
        let sent = apart
            && unsafe {
                let copy = (*stream).iface.cpy_tensor_async;
                copy.is_some_and(|copy| copy(stream, stream, &from.tensor(), &mut to.tensor()))
            };
        if !sent {
            let bytes = self.read(from).into_owned();
            self.write(to, &bytes);
        }
    }
}
