//! Memory for tensors, with guard pages on each side.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::ptr::null_mut;

use check::Extent;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

pub const HUGE_PAGE: usize = 2 << 20;

/// Padding after a region, as vector kernels may load a little past a tensor's last byte.
const SLACK: usize = 256;

/// Page-aligned memory of this process. No guest can reach it.
#[derive(Debug)]
pub struct Region {
    reservation: Range<*mut u8>,
    base: *mut u8,
    len: usize,
    writable: bool,
}

impl Region {
    /// A region of zeros, which takes no physical memory until it is written.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        let region = Self::reserve(len, true)?;
        region.zero(len + SLACK)?;
        Ok(region)
    }

    /// Maps a whole file, read-only. Every process that maps it shares one copy.
    pub fn of_file(file: &File) -> io::Result<Self> {
        let len = file
            .metadata()?
            .len()
            .try_into()
            .map_err(io::Error::other)?;
        let region = Self::reserve(len, false)?;
        region.zero(len + SLACK)?;
        // SAFETY: this replaces part of our own reservation, which nothing uses yet.
        unsafe {
            mmap(
                region.base.cast(),
                len,
                ProtFlags::READ,
                MapFlags::SHARED | MapFlags::FIXED,
                file,
                0,
            )
        }?;
        region.prefer_huge_pages();
        Ok(region)
    }

    fn reserve(len: usize, writable: bool) -> io::Result<Self> {
        let total = len
            .checked_add(3 * HUGE_PAGE)
            .ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start =
            unsafe { mmap_anonymous(null_mut(), total, ProtFlags::empty(), MapFlags::PRIVATE) }?
                .cast::<u8>();
        let base = start.map_addr(|address| (address + 1).next_multiple_of(HUGE_PAGE));
        Ok(Self {
            reservation: start..start.wrapping_add(total),
            base,
            len,
            writable,
        })
    }

    /// Puts fresh pages under the first `len` bytes.
    fn zero(&self, len: usize) -> io::Result<()> {
        let protection = if self.writable {
            ProtFlags::READ | ProtFlags::WRITE
        } else {
            ProtFlags::READ
        };
        // SAFETY: the reservation has room, and callers hold no reference into the region.
        unsafe {
            mmap_anonymous(
                self.base.cast(),
                len,
                protection,
                MapFlags::PRIVATE | MapFlags::FIXED,
            )
        }?;
        platform::avoid_huge_pages(self.base, len);
        Ok(())
    }

    /// Asks for huge pages: each token streams all the weights, and misses the TLB at every page.
    pub fn prefer_huge_pages(&self) {
        platform::prefer_huge_pages(self.base, self.len);
    }

    /// Unmaps pages of a file that will not be read again. They stay in the page cache.
    pub fn release(&self, range: Range<usize>) {
        assert!(!self.writable && range.end <= self.len);
        let start = range.start - range.start % HUGE_PAGE;
        let at = self.base.wrapping_add(start);
        // SAFETY: in a read-only region, a page that is dropped comes back with the same bytes.
        unsafe { platform::release_pages(at, range.end - start) };
    }

    pub fn base(&self) -> *mut u8 {
        self.base
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: mapped and readable. Kernels write to it only while no reference exists.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }
    }

    /// # Panics
    /// If the region maps a file.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.writable, "a file's region is read-only");
        // SAFETY: mapped, writable, and borrowed from `self` alone.
        unsafe { std::slice::from_raw_parts_mut(self.base, self.len) }
    }

    /// Zeroes the region by releasing its pages, so that a KV cache costs only what it holds.
    pub fn clear(&mut self) -> io::Result<()> {
        assert!(self.writable, "a file's region is read-only");
        self.zero(self.len + SLACK)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let Range { start, end } = self.reservation;
        // SAFETY: our own reservation, and the graphs that point into it are dropped first.
        let _ = unsafe { munmap(start.cast(), end.addr() - start.addr()) };
    }
}

pub fn range(extent: Extent) -> Range<usize> {
    let index = |bytes: u64| usize::try_from(bytes).expect("an extent lies in memory");
    index(extent.offset)..index(extent.end())
}
