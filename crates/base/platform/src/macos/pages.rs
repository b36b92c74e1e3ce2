//! Advice about memory. A kernel may refuse it, harmlessly.

use std::ops::Range;

use rustix::mm::{Advice, madvise};

/// Does nothing: Apple silicon gives programs pages of one size, 16 KiB.
pub fn prefer_huge_pages(_: *mut u8, _: usize) {}

pub fn avoid_huge_pages(_: *mut u8, _: usize) {}

/// The runs of `memory` that may hold anything but zeros, which is all of it.
pub fn touched_pages(memory: &[u8]) -> Vec<Range<usize>> {
    let all = 0..memory.len();
    vec![all]
}

/// Gives up `len` bytes from `start`, which is page-aligned. The pages are reused first.
///
/// # Safety
/// The pages must be mapped read-only, so that they come back the same.
pub unsafe fn release_pages(start: *mut u8, len: usize) {
    // SAFETY: as the caller promises.
    let _ = unsafe { madvise(start.cast(), len, Advice::DontNeed) };
}

/// Does nothing: Apple's allocator returns freed memory by itself.
pub fn return_free_memory() {}

pub fn bound_free_memory() {}
