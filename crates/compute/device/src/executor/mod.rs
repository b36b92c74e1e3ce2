//! The interface between a checked graph and the hardware that runs it.
//!
//! An executor lowers a graph once, to a [`Plan`]. Its caller then checks indices, takes turns and
//! meters, and hands the executor one [`Segment`] at a time.

mod attention_chunks;
mod cpu;
mod engine;
mod threads;

use std::fmt::Debug;
use std::rc::Rc;

use control::Kernels;
use kernels::Isa;
use lower::{Plan, Segment};

use self::cpu::Cpu;
pub use self::engine::Engine;
use crate::backend::Backend;
use crate::buffers::Buffers;
use crate::{Error, Ggml};
use control::turn::Resource;

pub trait Executor: Debug {
    /// The back end that holds the executor's buffers, and says which ops it can run.
    fn backend(&self) -> &Rc<Backend>;

    fn resource(&self) -> Resource;

    /// `graph` must have been checked against only the buffers that the back end can reach.
    fn compile(
        &self,
        graph: &check::Graph,
        buffers: &Buffers,
    ) -> Result<Box<dyn Executable>, Error>;
}

/// A plan, bound to memory.
pub trait Executable: Debug {
    fn plan(&self) -> &Plan;

    /// Runs a segment. A CPU uses at most `threads`, and returns when done. A GPU returns at once.
    ///
    /// # Safety
    /// `segment` must be of this plan, and the indices of its section have passed. The graph's
    /// buffers must be alive, and no reference into them may exist.
    unsafe fn run(&self, segment: &Segment, threads: u16) -> Result<(), Error>;
}

pub fn for_cpu(ggml: Ggml, threads: u16, kernels: Kernels) -> Rc<dyn Executor> {
    let engine = Engine::new(Backend::cpu(ggml, threads));
    match Isa::best().filter(|_| kernels == Kernels::Auto) {
        Some(isa) => Rc::new(Cpu::new(engine, isa, threads)),
        None => Rc::new(engine),
    }
}
