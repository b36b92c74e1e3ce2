//! Passes on our CUDA kernels, from the one copy of the files on the GPU.

use std::ops::Range;
use std::rc::Rc;

use control::CudaDriver;
use control::turn::{Resource, Turns};
use cuda::{Context, Image, Runner};
use lower::model::Heads;
use lower::{CheckedModel, Mismatch};
use weights::Weights;

use super::{Buffer, Hardware, Pass};
use crate::Error;
use crate::batcher::PassSize;
use crate::protocol::Answer;

#[derive(Debug)]
pub struct Gpu {
    context: Rc<Context>,
    runner: Runner,
}

#[derive(Debug)]
struct GpuBuffer {
    context: Rc<Context>,
    memory: cuda::Memory,
    size: usize,
}

impl Gpu {
    pub fn new(driver: &CudaDriver, files: &[Weights]) -> Result<Self, Error> {
        let context = Context::open(&driver.path)?;
        let image = Image::choose(&context, driver.is_portable).ok_or(cuda::Error::NoKernels)?;
        let mut runner = Runner::new(Rc::clone(&context), image)?;
        for Weights { region, .. } in files {
            runner.load(region.bytes(), |done| region.release(done))?;
        }
        Ok(Self { context, runner })
    }
}

impl Hardware for Gpu {
    fn describe(&self) -> Result<Answer, Error> {
        let (name, (free, total)) = (self.context.name.clone(), self.context.memory()?);
        Ok(Answer::Gpu { name, free, total })
    }

    /// A chunk and a few steps fill one tile of 128 tokens. Fewer would leave much of a large GPU idle.
    fn pass_size(&self) -> PassSize {
        PassSize {
            tokens: 512,
            chunk: 120,
            multiply_adds: 1 << 44,
        }
    }

    fn check(&self, model: &CheckedModel) -> Result<(), Mismatch> {
        cuda::check(model)
    }

    fn allocate(&self, size: usize) -> Result<Option<Box<dyn Buffer>>, Error> {
        let memory = match self.context.allocate(size.max(1)) {
            Err(cuda::Error::OutOfMemory) => return Ok(None),
            other => other?,
        };
        let context = Rc::clone(&self.context);
        let mut buffer = GpuBuffer {
            context,
            memory,
            size,
        };
        // It may have been another VM's.
        buffer.clear()?;
        Ok(Some(Box::new(buffer)))
    }

    unsafe fn pin(&self, base: *mut u8, len: usize) -> Option<cuda::Pinned> {
        // SAFETY: as the caller promises.
        unsafe { self.context.pin(base, len) }
    }

    unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) -> Result<(), Error> {
        // SAFETY: as the caller promises. A buffer and a pinned mailbox wait for the stream when they are dropped,
        // and a copy is done with any other mailbox when it returns.
        Ok(unsafe { self.context.copy(to, from, len) }?)
    }

    unsafe fn fill(&self, to: *mut u8, value: u8, len: usize) -> Result<(), Error> {
        // SAFETY: as for a copy.
        Ok(unsafe { self.context.fill(to, value, len) }?)
    }

    unsafe fn shift(
        &mut self,
        heads: &Heads,
        keys: *mut u8,
        positions: &[i32],
    ) -> Result<(), Error> {
        cuda::check_heads(heads)?;
        // SAFETY: as the caller promises.
        Ok(unsafe {
            self.runner
                .shift(heads, keys.expose_provenance() as u64, positions)
        }?)
    }

    fn finish(&self) -> Result<(), Error> {
        Ok(self.context.finish()?)
    }

    unsafe fn run(&mut self, pass: &Pass, turns: &mut Turns) -> Result<(), Error> {
        turns.acquire(Resource::Gpu, pass.demand, || ());
        // SAFETY: as the caller promises.
        Ok(unsafe { self.runner.run(pass.model, &pass.pieces, &pass.outputs) }?)
    }
}

impl Buffer for GpuBuffer {
    fn base(&self) -> *mut u8 {
        self.memory.base()
    }

    fn size(&self) -> usize {
        self.size
    }

    fn clear(&mut self) -> Result<(), Error> {
        // SAFETY: those are its bytes, and it waits for the stream when it is dropped.
        Ok(unsafe { self.context.fill(self.base(), 0, self.size) }?)
    }

    fn touched(&self) -> Vec<Range<usize>> {
        let whole = 0..self.size;
        vec![whole]
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        // A fault shows in the next call too.
        let _ = self.context.finish();
    }
}
