//! A GPU through NVIDIA's driver alone.

use std::rc::Rc;

use cuda::{Context, Memory};
use wire::message::MemoryInfo;

use super::stream::{Allocation, GpuSpan, Stream};
use crate::backend::GgmlBuffer;

impl Allocation for Memory {
    fn base(&self) -> *mut u8 {
        self.base()
    }

    fn record(&self) -> Option<&GgmlBuffer> {
        None
    }
}

/// Ends the device on an error. After a fault, CUDA refuses all that this process asks.
fn or_exit<T>(outcome: Result<T, cuda::Error>) -> T {
    outcome.unwrap_or_else(|cause| {
        eprintln!("error: {cause}");
        std::process::exit(1)
    })
}

fn unless_full(outcome: Result<Memory, cuda::Error>) -> Option<Box<dyn Allocation>> {
    match outcome {
        Err(cuda::Error::OutOfMemory) => None,
        other => Some(Box::new(or_exit(other))),
    }
}

impl Stream for Rc<Context> {
    fn description(&self) -> String {
        self.name.clone()
    }

    fn memory(&self) -> MemoryInfo {
        let (free, total) = or_exit(Context::memory(self));
        MemoryInfo { free, total }
    }

    fn allocate(&self, len: usize) -> Option<Box<dyn Allocation>> {
        let memory = unless_full(Context::allocate(self, len))?;
        // SAFETY: those are its bytes, and its owner waits for the stream before dropping it.
        or_exit(unsafe { Context::fill(self, memory.base(), 0, len) });
        Some(memory)
    }

    fn allocate_pinned(&self, len: usize) -> Option<Box<dyn Allocation>> {
        unless_full(Context::allocate_pinned(self, len))
    }

    unsafe fn upload(&self, to: GpuSpan, from: *const u8) {
        // SAFETY: as the caller promises.
        or_exit(unsafe { Context::copy(self, to.start, from, to.len) })
    }

    unsafe fn download(&self, to: *mut u8, from: GpuSpan) {
        // SAFETY: as the caller promises.
        or_exit(unsafe { Context::copy(self, to, from.start, from.len) })
    }

    fn copy(&self, from: GpuSpan, to: GpuSpan) -> bool {
        // SAFETY: both spans lie in memory that is alive, and they do not overlap.
        or_exit(unsafe { Context::copy(self, to.start, from.start, to.len) });
        true
    }

    fn fill(&self, to: GpuSpan, value: u8) {
        // SAFETY: the span lies in memory that is alive.
        or_exit(unsafe { Context::fill(self, to.start, value, to.len) })
    }

    fn finish(&self) {
        or_exit(Context::finish(self))
    }
}
