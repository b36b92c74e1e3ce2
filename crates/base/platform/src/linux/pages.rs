//! Advice about memory. A kernel may refuse it, harmlessly.

use rustix::mm::{Advice, madvise};

/// Asks for huge pages under `len` bytes from `start`, which is page-aligned.
pub fn prefer_huge_pages(start: *mut u8, len: usize) {
    // SAFETY: the advice changes no contents, whatever the range holds.
    let _ = unsafe { madvise(start.cast(), len, Advice::LinuxHugepage) };
}

/// Gives up `len` bytes from `start`, which is page-aligned. The pages stay in the page cache.
///
/// # Safety
/// The pages must be mapped read-only, so that they come back the same.
pub unsafe fn release_pages(start: *mut u8, len: usize) {
    // SAFETY: as the caller promises.
    let _ = unsafe { madvise(start.cast(), len, Advice::LinuxDontNeed) };
}

/// Returns freed memory to the kernel. glibc otherwise keeps it, in one of many arenas.
pub fn return_free_memory() {
    // SAFETY: no safe wrapper exists. It touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Fixes glibc's thresholds. Otherwise freeing a large block raises how much it keeps at the top of
/// every arena, up to 64 MiB, which [`return_free_memory`] does not reach. Call this before any
/// thread is started.
pub fn bound_free_memory() {
    #[cfg(target_env = "gnu")]
    for bound in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: no safe wrapper exists. Both are hints, and any size is valid.
        unsafe { libc::mallopt(bound, 256 << 10) };
    }
}
