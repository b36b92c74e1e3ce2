//! Advice about memory. A kernel may refuse it, harmlessly.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::mm::{Advice, madvise};

/// Asks for huge pages under `len` bytes from `start`, which is page-aligned.
pub fn prefer_huge_pages(start: *mut u8, len: usize) {
    // SAFETY: the advice changes no contents, whatever the range holds.
    let _ = unsafe { madvise(start.cast(), len, Advice::LinuxHugepage) };
}

/// Asks for ordinary pages, also where the kernel's default is huge ones.
pub fn avoid_huge_pages(start: *mut u8, len: usize) {
    // SAFETY: the advice changes no contents, whatever the range holds.
    let _ = unsafe { madvise(start.cast(), len, Advice::LinuxNoHugepage) };
}

/// The runs of `memory`, which is anonymous and page-aligned, that may hold anything but zeros.
/// Reading the rest to find that out would take a page fault for every page.
pub fn touched_pages(memory: &[u8]) -> Vec<Range<usize>> {
    let all = 0..memory.len();
    mapped_runs(memory).unwrap_or_else(|_| vec![all])
}

fn mapped_runs(memory: &[u8]) -> io::Result<Vec<Range<usize>>> {
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    let (page, mut runs) = (rustix::param::page_size(), Vec::<Range<usize>>::new());
    let mut entries = vec![[0; 8]; memory.len().div_ceil(page)];
    let first = (memory.as_ptr().addr() / page * size_of::<u64>()) as u64;
    File::open("/proc/self/pagemap")?.read_exact_at(entries.as_flattened_mut(), first)?;
    for (start, entry) in (0..).step_by(page).zip(entries) {
        let end = memory.len().min(start + page);
        match runs.last_mut() {
            _ if u64::from_ne_bytes(entry) & PRESENT_OR_SWAPPED == 0 => {}
            Some(run) if run.end == start => run.end = end,
            _ => runs.push(start..end),
        }
    }
    Ok(runs)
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
/// every arena, up to 64 MiB, which [`return_free_memory`] does not reach. It also keeps the arenas few:
/// by default there are eight for each core, and each keeps pages that are mostly free. Call this
/// before any thread is started.
pub fn bound_free_memory() {
    #[cfg(target_env = "gnu")]
    for (option, value) in [
        (libc::M_MMAP_THRESHOLD, 256 << 10),
        (libc::M_TRIM_THRESHOLD, 256 << 10),
        (libc::M_ARENA_MAX, 4),
    ] {
        // SAFETY: no safe wrapper exists. All are hints, and any value is valid.
        unsafe { libc::mallopt(option, value) };
    }
}
