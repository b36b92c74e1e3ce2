//! Tracks llama.cpp's mappings of the model, by interposing three functions of the C library.
//!
//! That tells us which file range a pointer means. It also lets us drop the loader's requests to
//! read the whole file in, which would pull every weight through the guest.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use libc::off_t;
use wire::boot::file_variable;

struct Mapping {
    addresses: Range<usize>,
    file: u64,
    offset: u64,
}

/// Mappings of attached files that are still whole.
fn mappings() -> MutexGuard<'static, Vec<Mapping>> {
    static MAPPINGS: Mutex<Vec<Mapping>> = Mutex::new(Vec::new());
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The attached file and offset that `size` bytes at `address` map, if any.
pub fn find(address: usize, size: usize) -> Option<(u64, u64)> {
    let mappings = mappings();
    let mapping = mappings
        .iter()
        .find(|m| m.addresses.contains(&address) && size <= m.addresses.end - address)?;
    Some((
        mapping.file,
        mapping.offset + (address - mapping.addresses.start) as u64,
    ))
}

/// Forgets a range. The loader unmaps parts of the model, and the heap reuses the addresses.
fn forget(address: usize, size: usize) {
    mappings().retain(|m| {
        m.addresses.end <= address || address.saturating_add(size) <= m.addresses.start
    });
}

fn attached_file(fd: c_int) -> Option<u64> {
    // SAFETY: `fd` is not -1, and the caller of `mmap` keeps it open.
    let opened =
        rustix::fs::fstat((fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?).ok()?;
    let paths = (0..).map_while(|index| std::env::var_os(file_variable(index)));
    let is_it = |path| {
        rustix::fs::stat(path).is_ok_and(|s| (s.st_dev, s.st_ino) == (opened.st_dev, opened.st_ino))
    };
    (0..)
        .zip(paths)
        .find_map(|(number, path)| is_it(path).then_some(number))
}

/// # Safety
/// As for the C library's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mmap(
    hint: *mut c_void,
    size: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> *mut c_void {
    let file = attached_file(fd).filter(|_| flags & libc::MAP_ANONYMOUS == 0);
    let flags = if file.is_some() {
        flags & !libc::MAP_POPULATE
    } else {
        flags
    };
    let [protection, flags, fd] = [protection, flags, fd].map(libc::c_long::from);
    // SAFETY: the caller's own request, made directly.
    let mapped = unsafe { libc::syscall(libc::SYS_mmap, hint, size, protection, flags, fd, offset) }
        as *mut c_void;
    if mapped != libc::MAP_FAILED {
        forget(mapped.addr(), size);
        if let Some(file) = file {
            mappings().push(Mapping {
                addresses: mapped.addr()..mapped.addr() + size,
                file,
                offset: offset.cast_unsigned(),
            });
        }
    }
    mapped
}

/// # Safety
/// As for the C library's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn munmap(address: *mut c_void, size: usize) -> c_int {
    forget(address.addr(), size);
    // SAFETY: the caller's own request, made directly.
    if unsafe { libc::syscall(libc::SYS_munmap, address, size) } == 0 {
        0
    } else {
        -1
    }
}

/// Ignores the advice, which is only a hint. The one caller advises on the model.
#[unsafe(no_mangle)]
pub extern "C" fn posix_madvise(_: *mut c_void, _: usize, _: c_int) -> c_int {
    0
}
