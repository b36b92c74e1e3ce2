//! Advice about memory. A kernel may refuse it, harmlessly.

use rustix::mm::{Advice, madvise};

/// Apple silicon gives programs pages of one size, 16 KiB, so there is nothing to ask for.
pub fn prefer_huge_pages(_: *mut u8, _: usize) {}

/// Gives up `len` bytes from `start`, which lies on a page's edge. They are the first to be reused.
///
/// # Safety
/// They must be mapped read-only, so that they come back the same.
pub unsafe fn release_pages(start: *mut u8, len: usize) {
    // SAFETY: as the caller promises.
    let _ = unsafe { madvise(start.cast(), len, Advice::DontNeed) };
}

/// Apple's allocator does that unasked.
pub fn return_free_memory() {}

pub fn bound_free_memory() {}
