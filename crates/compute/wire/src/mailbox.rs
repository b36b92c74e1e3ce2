//! The shared memory. The other side can change it at any moment, so no reference into it ever
//! leaves this module: bytes are copied in, or copied out.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

/// The guest backs the mailbox with huge pages, the only kind that its kernel never moves.
pub const PAGE_BYTES: usize = 2 << 20;
pub const PAGES: usize = 8;
pub const BYTES: usize = PAGES * PAGE_BYTES;

/// Where each page of the mailbox lies in the file behind it, counted in pages.
pub type PageList = [u64; PAGES];

/// The page list of a file that holds the mailbox and nothing else.
pub const IN_ORDER: PageList = [0, 1, 2, 3, 4, 5, 6, 7];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("mailbox page {page} is outside the {pages} shared pages")]
    Outside { page: u64, pages: u64 },
    #[error("mailbox page {0} is listed twice")]
    Repeated(u64),
    #[error("cannot map the mailbox: {0}")]
    Map(io::Error),
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Map(errno.into())
    }
}

/// [`BYTES`] of memory that another process or a guest sees too.
#[derive(Debug)]
pub struct Mailbox(NonNull<u8>);

// SAFETY: the mapping belongs to the process, not to the thread that made it.
unsafe impl Send for Mailbox {}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mailbox {
    /// Maps a file that is the mailbox, whole.
    pub fn map(file: impl AsFd) -> Result<Self, Error> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe {
            mmap(
                ptr::null_mut(),
                BYTES,
                READ_WRITE,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        Ok(Self::own(base.cast()))
    }

    /// Maps the listed pages of `file` side by side, and no other part of it.
    pub fn gather(file: impl AsFd, list: &PageList) -> Result<Self, Error> {
        let size = rustix::fs::fstat(&file)?.st_size;
        let pages = u64::try_from(size).unwrap_or(0) / PAGE_BYTES as u64;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe {
            mmap_anonymous(
                ptr::null_mut(),
                BYTES,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
        }?;
        let mailbox = Self::own(base.cast());
        for (index, &page) in list.iter().enumerate() {
            if page >= pages {
                return Err(Error::Outside { page, pages });
            }
            if list[..index].contains(&page) {
                return Err(Error::Repeated(page));
            }
            let at = mailbox.at(index * PAGE_BYTES, PAGE_BYTES).cast();
            let flags = MapFlags::SHARED | MapFlags::FIXED;
            // SAFETY: this replaces one page of the reservation above, which nothing uses yet.
            unsafe {
                mmap(
                    at,
                    PAGE_BYTES,
                    READ_WRITE,
                    flags,
                    &file,
                    page * PAGE_BYTES as u64,
                )
            }?;
        }
        Ok(mailbox)
    }

    fn own(base: *mut u8) -> Self {
        Self(NonNull::new(base).expect("mmap does not return null"))
    }

    pub fn address(&self) -> usize {
        self.0.addr().get()
    }

    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range, and no slice can point into the mailbox.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len())
        }
    }

    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as in `copy_in`. A racing writer can spoil only the copy, which is checked later.
        unsafe {
            ptr::copy_nonoverlapping(
                self.at(offset, bytes.len()),
                bytes.as_mut_ptr(),
                bytes.len(),
            )
        }
    }

    /// Writes a word, which the other side sees only after all that was copied in before it.
    pub fn store(&self, offset: usize, word: u64) {
        self.word(offset).store(word, Ordering::SeqCst);
    }

    pub fn load(&self, offset: usize) -> u64 {
        self.word(offset).load(Ordering::SeqCst)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(
            offset.is_multiple_of(8),
            "mailbox word at {offset} is not aligned"
        );
        // SAFETY: in range, aligned and mapped as long as `self`; an atomic expects other writers.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    /// The address of a range, for a copy that some other hardware does.
    ///
    /// # Panics
    /// If the range is not inside.
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= BYTES && len <= BYTES - offset,
            "{len} bytes at {offset} leave the mailbox"
        );
        self.0.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and nothing that points into it outlives `self`.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), BYTES) };
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use super::*;

    pub fn file(pages: usize) -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len((pages * PAGE_BYTES) as u64).unwrap();
        file
    }

    #[test]
    fn scattered_pages_read_as_one_range() {
        let file = file(16);
        let mailbox = Mailbox::gather(&file, &[9, 3, 4, 5, 6, 7, 8, 15]).unwrap();
        mailbox.copy_in(PAGE_BYTES - 2, b"abcd");
        let (mut end, mut start) = ([0; 2], [0; 2]);
        file.read_exact_at(&mut end, 10 * PAGE_BYTES as u64 - 2)
            .unwrap();
        file.read_exact_at(&mut start, 3 * PAGE_BYTES as u64)
            .unwrap();
        assert_eq!((&end, &start), (b"ab", b"cd"));
    }

    #[test]
    fn a_bad_page_list_is_refused() {
        let outside = Mailbox::gather(file(8), &[0, 1, 2, 3, 4, 5, 6, 8]);
        assert!(matches!(outside, Err(Error::Outside { page: 8, pages: 8 })));
        let repeated = Mailbox::gather(file(8), &[0, 1, 2, 3, 4, 5, 6, 2]);
        assert!(matches!(repeated, Err(Error::Repeated(2))));
    }
}
