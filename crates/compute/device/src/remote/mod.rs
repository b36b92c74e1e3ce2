//! Memory that the device reaches only by copies: a GPU's, through ggml, or the executor's.
//!
//! Copies and graphs go to one stream, in order, and return at once. Bytes in transit lie in a
//! staging buffer, from which the other side fetches them by itself.

mod executor;
mod ggml;
mod stream;

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use control::turn::Resource;

use self::stream::{Allocation, STAGING};
pub use self::stream::{Span, Stream};
use crate::Error;
use crate::backend::GgmlBuffer;

#[derive(Debug)]
pub struct Remote {
    /// The hardware that the memory is of.
    pub resource: Resource,
    pub is_executor: bool,
    staging: Box<dyn Allocation>,
    /// How much of `staging` the stream may still be using.
    staged: usize,
    /// Recent writes and their staging offsets. Only a later entry can have changed their bytes.
    written: Vec<(Span, usize)>,
    /// The buffer for tensors without elements, as ggml's back end looks at every operand's buffer.
    placeholder: Option<RemoteMemory>,
    pub stream: Rc<dyn Stream>,
}

/// Zeroed memory. Its owner calls [`Remote::finish`] before dropping it.
#[derive(Debug)]
pub struct RemoteMemory {
    allocation: Box<dyn Allocation>,
    len: usize,
    /// Whether a span has been taken. Until then it is all zeros.
    is_used: Cell<bool>,
}

impl RemoteMemory {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn record(&self) -> Option<&GgmlBuffer> {
        self.allocation.record()
    }

    pub fn whole(&self) -> Span {
        self.is_used.set(true);
        Span {
            record: self.record().map(GgmlBuffer::raw),
            start: self.allocation.base(),
            len: self.len,
        }
    }

    pub fn span(&self, range: Range<usize>) -> Span {
        self.whole().part(range)
    }
}

impl Remote {
    pub fn of_gpu(stream: Rc<dyn Stream>) -> Result<Self, Error> {
        let mut remote = Self::new(stream, Resource::Gpu, false)?;
        remote.placeholder = Some(remote.allocate(0).ok_or(Error::GpuFull)?);
        Ok(remote)
    }

    pub fn of_executor(client: Rc<::executor::Client>, resource: Resource) -> Result<Self, Error> {
        Self::new(Rc::new(client), resource, true)
    }

    fn new(stream: Rc<dyn Stream>, resource: Resource, is_executor: bool) -> Result<Self, Error> {
        Ok(Self {
            resource,
            is_executor,
            staging: stream.allocate_staging().ok_or(Error::GpuFull)?,
            staged: 0,
            written: Vec::new(),
            placeholder: None,
            stream,
        })
    }

    pub fn allocate(&self, len: usize) -> Option<RemoteMemory> {
        Some(RemoteMemory {
            allocation: self.stream.allocate(len)?,
            len,
            is_used: false.into(),
        })
    }

    pub fn placeholder(&self) -> Option<&GgmlBuffer> {
        self.placeholder.as_ref()?.record()
    }

    /// The parts of `memory` that may hold anything but zeros. `None` if that is not known.
    pub fn touched(&self, memory: &RemoteMemory) -> Option<Vec<Range<usize>>> {
        match memory.is_used.get() {
            true => self.stream.touched(memory.whole()),
            false => Some(Vec::new()),
        }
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

    pub fn write(&mut self, to: Span, bytes: &[u8]) {
        // Small chunks let a GPU fetch one while we stage the next.
        const CHUNK: usize = 2 << 20;
        for (at, chunk) in (0..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            self.write_with(to.part(at..at + chunk.len()), |it| {
                it.copy_from_slice(chunk)
            });
        }
    }

    /// # Panics
    /// If the span is longer than the staging buffer.
    pub fn write_with<T>(&mut self, to: Span, produce: impl FnOnce(&mut [u8]) -> T) -> T {
        let start = self.stage(to.len);
        let staged = self.staged(start, to.len);
        self.written.push((to, start));
        // SAFETY: nothing else uses that part until the stream has finished, and `to` is as long.
        unsafe {
            let produced = produce(&mut *staged);
            self.stream.upload(to, staged.cast());
            produced
        }
    }

    /// Reads a span. Waits for the stream, unless the bytes were just written and are still staged.
    pub fn read(&mut self, from: Span) -> Cow<'_, [u8]> {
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

    fn just_written(&self, span: Span) -> Option<usize> {
        let wanted = span.addresses();
        let (last, start) = self
            .written
            .iter()
            .map(|&(written, start)| (written.addresses(), start))
            .rfind(|(written, _)| written.start < wanted.end && wanted.start < written.end)?;
        (last.start <= wanted.start && wanted.end <= last.end)
            .then(|| start + (wanted.start - last.start))
    }

    pub fn copy(&mut self, from: Span, to: Span) {
        assert_eq!(from.len, to.len);
        self.forget_writes();
        let are_apart = from.start.addr().abs_diff(to.start.addr()) >= to.len;
        if !(are_apart && self.stream.copy(from, to)) {
            let bytes = self.read(from).into_owned();
            self.write(to, &bytes);
        }
    }
}
