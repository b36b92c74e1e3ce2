//! The interface between a checked graph and the hardware that runs it.
//!
//! An executor lowers a graph once, to a [`Plan`]. Its caller then checks indices, takes turns and
//! meters, and hands the executor one [`Segment`] at a time.

mod attention_chunks;
mod cpu;
mod cuda;
mod engine;
mod threads;

use std::fmt::Debug;
use std::rc::Rc;

use control::{GpuLibrary, Kernels};
use kernels::Isa;
use lower::{Plan, Segment};
use wire::message::DeviceInfo;

use self::cpu::Cpu;
use self::cuda::Cuda;
use self::engine::Engine;
use crate::backend::Backend;
use crate::buffers::Buffers;
use crate::gpu::Gpu;
use crate::{Error, Ggml};
use control::turn::Resource;

pub trait Executor: Debug {
    /// The back end that says which ops can run, and how much memory their results need.
    fn backend(&self) -> &Rc<Backend>;

    fn resource(&self) -> Resource;

    fn info(&self) -> DeviceInfo {
        self.backend().info()
    }

    /// `graph` must have been checked against only the buffers of the executor's resource.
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

/// A GPU's executor, and its memory. `cpu` runs the graphs that our kernels refuse.
pub fn for_gpu(
    ggml: Ggml,
    library: &GpuLibrary,
    cpu: &dyn Executor,
) -> Result<(Rc<dyn Executor>, Gpu), Error> {
    Ok(match library {
        GpuLibrary::Ggml(path) => {
            let engine = Engine::new(Backend::gpu(ggml, path)?);
            let gpu = Gpu::new(engine.backend().clone())?;
            (Rc::new(engine), gpu)
        }
        GpuLibrary::Driver { path, is_portable } => {
            let context = ::cuda::Context::open(path)?;
            let executor = Cuda::new(&context, *is_portable, Rc::clone(cpu.backend()))?;
            (Rc::new(executor), Gpu::new(Rc::new(context))?)
        }
    })
}
