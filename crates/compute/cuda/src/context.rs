//! The first GPU, with its memory and one stream. Work on the stream runs in order, and in the background.

use std::ffi::{CStr, c_int};
use std::path::Path;
use std::ptr::null_mut;
use std::rc::Rc;

use crate::driver::{Driver, Error, Handle};

/// A card's compute capability: its major and its minor number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capability(pub u32, pub u32);

/// It belongs to the thread that opened it.
#[derive(Debug)]
pub struct Context {
    pub(crate) driver: Driver,
    pub(crate) stream: Handle,
    pub(crate) multiprocessors: u32,
    /// The most shared memory of one block.
    pub(crate) shared_bytes: u32,
    pub(crate) l2_bytes: u32,
    /// The memory's peak rate, for each cycle of the multiprocessors.
    pub(crate) bytes_per_cycle: u32,
    pub(crate) capability: Capability,
    /// The latest CUDA that the driver supports, as 12080 for 12.8.
    pub(crate) version: u32,
    pub name: String,
}

/// Memory of the GPU, or pinned memory of the host. Its owner waits for the stream before dropping it.
#[derive(Debug)]
pub struct Memory {
    context: Rc<Context>,
    base: *mut u8,
    len: usize,
    is_pinned: bool,
}

/// Memory of the host that the GPU reaches by itself, until this is dropped.
#[derive(Debug)]
pub struct Pinned {
    context: Rc<Context>,
    base: *mut u8,
}

/// `CUdevice_attribute`.
#[derive(Clone, Copy)]
enum Attribute {
    ClockRate = 13,
    Multiprocessors = 16,
    MemoryClockRate = 36,
    MemoryBusWidth = 37,
    L2Bytes = 38,
    Major = 75,
    Minor = 76,
    MostSharedMemory = 97,
}

impl Context {
    pub fn open(library: &Path) -> Result<Rc<Self>, Error> {
        const NON_BLOCKING: u32 = 1;
        let driver = Driver::load(library)?;
        let (mut device, mut context, mut stream) = (0, null_mut(), null_mut());
        let (mut name, mut version) = ([0; 256], 0);
        // SAFETY: each call gets the handles of the calls before it, and room for its result.
        unsafe {
            driver.init(0)?;
            driver.version(&raw mut version)?;
            driver.device(&raw mut device, 0)?;
            driver.name(name.as_mut_ptr(), 255, device)?;
            driver.retain_context(&raw mut context, device)?;
            driver.set_context(context)?;
            driver.create_stream(&raw mut stream, NON_BLOCKING)?;
        }
        let get = |attribute: Attribute| {
            let mut value = 0;
            // SAFETY: the device exists, and the value is an integer.
            unsafe { driver.attribute(&raw mut value, attribute as c_int, device) }.map(|()| value)
        };
        // The memory moves a bit on each of its lines twice in a cycle.
        let rate = u64::from(get(Attribute::MemoryClockRate)?)
            * u64::from(get(Attribute::MemoryBusWidth)?)
            / 4;
        let bytes_per_cycle = rate / u64::from(get(Attribute::ClockRate)?.max(1));
        let name = CStr::from_bytes_until_nul(&name).expect("the last byte is zero");
        Ok(Rc::new(Self {
            multiprocessors: get(Attribute::Multiprocessors)?,
            shared_bytes: get(Attribute::MostSharedMemory)?,
            l2_bytes: get(Attribute::L2Bytes)?,
            bytes_per_cycle: bytes_per_cycle.try_into().unwrap_or(u32::MAX),
            capability: Capability(get(Attribute::Major)?, get(Attribute::Minor)?),
            name: name.to_string_lossy().into(),
            version,
            stream,
            driver,
        }))
    }

    /// The free bytes, and all.
    pub fn memory(&self) -> Result<(u64, u64), Error> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it only writes the two figures.
        unsafe { self.driver.memory(&raw mut free, &raw mut total) }?;
        Ok((free, total))
    }

    /// Memory of the GPU that may hold anything. It is aligned to 256 bytes.
    pub fn allocate(self: &Rc<Self>, len: usize) -> Result<Memory, Error> {
        self.allocate_in(len, false)
    }

    /// Memory of the host that the GPU reaches by itself.
    pub fn allocate_pinned(self: &Rc<Self>, len: usize) -> Result<Memory, Error> {
        self.allocate_in(len, true)
    }

    fn allocate_in(self: &Rc<Self>, len: usize, is_pinned: bool) -> Result<Memory, Error> {
        let mut base = null_mut();
        // SAFETY: both only write the address.
        unsafe {
            match is_pinned {
                true => self.driver.allocate_pinned(&raw mut base, len),
                false => self.driver.allocate(&raw mut base, len),
            }
        }?;
        Ok(Memory {
            context: Rc::clone(self),
            base,
            len,
            is_pinned,
        })
    }

    /// Pins memory that the host has mapped. Copies work without that too, more slowly.
    ///
    /// # Safety
    /// The range must stay mapped until the result is dropped.
    pub unsafe fn pin(self: &Rc<Self>, base: *mut u8, len: usize) -> Option<Pinned> {
        // SAFETY: as the caller promises.
        unsafe { self.driver.pin(base, len, 0) }.ok()?;
        let context = Rc::clone(self);
        Some(Pinned { context, base })
    }

    /// Queues a copy. A source that is neither the GPU's nor pinned has been read when this returns.
    ///
    /// # Safety
    /// The ranges must not overlap, and must stay allocated until the stream has finished.
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) -> Result<(), Error> {
        // SAFETY: as the caller promises.
        unsafe { self.driver.copy(to, from, len, self.stream) }
    }

    /// # Safety
    /// The range must be the GPU's, and stay allocated until the stream has finished.
    pub unsafe fn fill(&self, to: *mut u8, value: u8, len: usize) -> Result<(), Error> {
        // SAFETY: as the caller promises.
        unsafe { self.driver.fill(to, value, len, self.stream) }
    }

    /// Waits for the stream. A kernel's fault shows here, and in every call after it.
    pub fn finish(&self) -> Result<(), Error> {
        // SAFETY: the stream is alive.
        unsafe { self.driver.synchronize(self.stream) }
    }
}

impl Memory {
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    #[expect(
        clippy::len_without_is_empty,
        reason = "CUDA allocates no empty memory"
    )]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let driver = &self.context.driver;
        // SAFETY: the memory is ours, and the stream is done with it. This fails only after a fault.
        let _ = unsafe {
            match self.is_pinned {
                true => driver.free_pinned(self.base),
                false => driver.free(self.base),
            }
        };
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: we pinned it, and the stream is done with it. These fail only after a fault.
        let _ =
            (self.context.finish()).and_then(|()| unsafe { self.context.driver.unpin(self.base) });
    }
}
