//! A slot's state as llama.cpp serialises it, without its tensors.
//!
//! llama.cpp writes the state into one block of memory: a little bookkeeping, between long copies of
//! the KV cache. We give it address space for the whole block, and divert the copies to the device. So
//! only the pages with bookkeeping ever exist in the guest.

use std::io;
use std::ops::Range;
use std::ptr::null_mut;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use wire::message::Address;

pub struct StateImage {
    base: *mut u8,
    len: usize,
    /// The copies that llama.cpp believes it has made: a place on the device, and one in the image.
    pub diverted: Vec<(Address, Range<usize>)>,
}

// SAFETY: the image owns its mapping.
unsafe impl Send for StateImage {}

impl StateImage {
    pub fn new(len: usize) -> io::Result<Self> {
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: the kernel picks the address, so nothing is replaced. The advice changes no contents.
        let base = unsafe {
            let base = mmap_anonymous(null_mut(), len, protection, flags | MapFlags::NORESERVE)?;
            let _ = madvise(base, len, Advice::LinuxNoHugepage);
            base.cast()
        };
        Ok(Self {
            base,
            len,
            diverted: Vec::new(),
        })
    }

    pub fn base(&self) -> *mut u8 {
        self.base
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: mapped, writable, and borrowed from `self` alone.
        unsafe { std::slice::from_raw_parts_mut(self.base, self.len) }
    }

    /// Records a copy between `device` and the `size` bytes at `guest`, if those are in the image.
    pub fn divert(&mut self, device: Address, guest: usize, size: usize) -> bool {
        let start = guest.wrapping_sub(self.base.addr());
        let is_inside = start < self.len && size <= self.len - start;
        if is_inside {
            self.diverted.push((device, start..start + size));
        }
        is_inside
    }

    /// The parts of the image that were not diverted, in order.
    pub fn bookkeeping(&mut self) -> Vec<Range<usize>> {
        self.diverted.sort_by_key(|(_, range)| range.start);
        let ends = self.diverted.iter().map(|(_, range)| range.end);
        let starts = self.diverted.iter().map(|(_, range)| range.start);
        let gaps = [0].into_iter().chain(ends).zip(starts.chain([self.len]));
        gaps.map(|(start, end)| start..end)
            .filter(|gap| !gap.is_empty())
            .collect()
    }
}

impl Drop for StateImage {
    fn drop(&mut self) {
        // SAFETY: our own mapping, which llama.cpp has finished with.
        let _ = unsafe { munmap(self.base.cast(), self.len) };
    }
}
