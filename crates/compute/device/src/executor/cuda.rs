//! Runs a decoder's whole graph, or a shift of its cache, on our CUDA kernels. It refuses any other graph.

use std::cell::RefCell;
use std::rc::Rc;

use control::turn::Resource;
use cuda::{CacheShift, Context, Image, Program, Runner};
use lower::{Decoder, Plan, Segment, Shift};
use wire::message::DeviceInfo;

use super::{Executable, Executor};
use crate::Error;
use crate::backend::{Backend, padded};
use crate::buffers::Buffers;

#[derive(Debug)]
pub struct Cuda {
    name: String,
    runner: Rc<RefCell<Runner>>,
    /// The CPU's back end, which gets the other graphs.
    fallback: Rc<Backend>,
}

#[derive(Debug)]
struct CudaExecutable {
    plan: Plan,
    work: Work,
    runner: Rc<RefCell<Runner>>,
}

#[derive(Debug)]
enum Work {
    Decoder(Rc<Program>),
    Shift(CacheShift),
}

impl Cuda {
    pub fn new(
        context: &Rc<Context>,
        is_portable: bool,
        fallback: Rc<Backend>,
    ) -> Result<Self, Error> {
        let image = Image::choose(context, is_portable);
        let runner = Runner::new(Rc::clone(context), image.ok_or(cuda::Error::NoKernels)?)?;
        Ok(Self {
            name: context.name.clone(),
            runner: Rc::new(runner.into()),
            fallback,
        })
    }
}

impl Executor for Cuda {
    fn backend(&self) -> &Rc<Backend> {
        &self.fallback
    }

    fn resource(&self) -> Resource {
        Resource::Gpu
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            description: padded(self.name.as_bytes()),
            feature_names: padded(&[]),
            alignment: 128,
            max_buffer_size: u64::MAX,
            pads_tensors: 0,
            optimizes: 0,
            maps_files: 0,
        }
    }

    fn compile(
        &self,
        graph: &check::Graph,
        buffers: &Buffers,
    ) -> Result<Box<dyn Executable>, Error> {
        let address = |extent: &Option<_>| extent.map_or(0, |it| buffers.pointer(it).addr() as u64);
        let addresses = Vec::from_iter(graph.extents().iter().map(address));
        let work = match Shift::all_of(graph) {
            Some(layers) => CacheShift::new(&layers, &addresses).map(Work::Shift),
            None => Decoder::of(graph)
                .and_then(|it| Ok(Work::Decoder(Program::new(it, addresses)?.into()))),
        };
        Ok(Box::new(CudaExecutable {
            work: work.map_err(Error::NoDecoder)?,
            plan: Plan::whole(graph),
            runner: Rc::clone(&self.runner),
        }))
    }
}

impl Executable for CudaExecutable {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    unsafe fn run(&self, _: &Segment, _: u16) -> Result<(), Error> {
        let mut runner = self.runner.borrow_mut();
        // SAFETY: as the caller promises. The plan is one segment, and a GPU's buffer ends in slack.
        let outcome = unsafe {
            match &self.work {
                Work::Decoder(program) => runner.run(program),
                Work::Shift(shift) => runner.shift(shift),
            }
        };
        Ok(outcome?)
    }
}
