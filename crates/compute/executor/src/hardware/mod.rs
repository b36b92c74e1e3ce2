//! What a pass runs on: the CPU or a GPU.

mod cpu;
mod gpu;
mod pool;

use std::fmt::Debug;
use std::ops::Range;
use std::rc::Rc;

use control::ExecutorConfig;
use control::turn::{Demand, Turns};
use lower::model::Heads;
use lower::{CheckedModel, Mismatch, Piece};
use weights::Weights;

use crate::Error;
use crate::batcher::PassSize;
use crate::protocol::Answer;

/// One pass over the weights.
#[derive(Debug)]
pub struct Pass<'a> {
    /// It has passed [`Hardware::check`].
    pub model: &'a Rc<CheckedModel>,
    /// They were checked for the model, are in buffers that are alive, and are within [`Hardware::pass_size`].
    pub pieces: Vec<Piece<'a>>,
    /// For each token that has an output, room for that in its own VM's mailbox.
    pub outputs: Vec<*mut u8>,
    pub demand: Demand,
}

/// Copies and fills may run in the background, in order.
pub trait Hardware: Debug {
    fn describe(&self) -> Result<Answer, Error>;

    fn pass_size(&self) -> PassSize;

    /// Checks that there are kernels for a model.
    fn check(&self, model: &CheckedModel) -> Result<(), Mismatch>;

    /// A buffer of zeros, or `None` if there is no room.
    fn allocate(&self, size: usize) -> Result<Option<Box<dyn Buffer>>, Error>;

    /// Lets a GPU reach a mailbox's data area by itself, until the result is dropped.
    ///
    /// # Safety
    /// The range must stay mapped until then.
    unsafe fn pin(&self, _base: *mut u8, _len: usize) -> Option<cuda::Pinned> {
        None
    }

    /// # Safety
    /// The ranges must be apart, and each in a buffer or a mailbox.
    unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) -> Result<(), Error>;

    /// # Safety
    /// The range must be in a buffer.
    unsafe fn fill(&self, to: *mut u8, value: u8, len: usize) -> Result<(), Error>;

    /// # Safety
    /// `heads` must be checked, and `keys` a table of theirs in a buffer, with a cell for each position.
    unsafe fn shift(
        &mut self,
        heads: &Heads,
        keys: *mut u8,
        positions: &[i32],
    ) -> Result<(), Error>;

    fn finish(&self) -> Result<(), Error>;

    /// Runs one pass, and copies its outputs out.
    ///
    /// # Safety
    /// The pass must be as [`Pass`] says.
    unsafe fn run(&mut self, pass: &Pass, turns: &mut Turns) -> Result<(), Error>;
}

pub trait Buffer: Debug {
    /// On a GPU, an address that the host cannot dereference.
    fn base(&self) -> *mut u8;

    fn size(&self) -> usize;

    fn clear(&mut self) -> Result<(), Error>;

    /// The parts that may hold anything but zeros.
    fn touched(&self) -> Vec<Range<usize>>;
}

pub fn open(config: &ExecutorConfig, files: Vec<Weights>) -> Result<Box<dyn Hardware>, Error> {
    Ok(match &config.gpu {
        Some(driver) => Box::new(gpu::Gpu::new(driver, &files)?),
        None => Box::new(cpu::Cpu::new(files, config.threads)?),
    })
}
