//! Runs a plan on our CPU kernels, and leaves to ggml the steps that have none.

use std::cell::RefCell;
use std::rc::Rc;

use kernels::{Bindings, Isa, Runner};
use lower::{Plan, Segment, Step};

use super::engine::BoundGraph;
use super::{Compiler, Engine, Executable};
use crate::Error;
use crate::backend::Backend;
use crate::buffers::Buffers;

#[derive(Debug)]
pub struct Cpu {
    fallback: Engine,
    /// The working memory that all of this compiler's graphs share.
    runner: Rc<RefCell<Runner>>,
}

#[derive(Debug)]
struct CpuExecutable {
    plan: Plan,
    memory: Bindings,
    fallback: BoundGraph,
    runner: Rc<RefCell<Runner>>,
}

impl Cpu {
    pub fn new(fallback: Engine, isa: Isa, threads: u16) -> Self {
        fallback.backend().use_reference_kernels();
        Self {
            fallback,
            runner: Rc::new(Runner::new(isa, threads.into()).into()),
        }
    }
}

impl Compiler for Cpu {
    fn backend(&self) -> &Rc<Backend> {
        self.fallback.backend()
    }

    fn compile(
        &self,
        graph: &check::Graph,
        buffers: &Buffers,
    ) -> Result<Box<dyn Executable>, Error> {
        Ok(Box::new(CpuExecutable {
            fallback: self.fallback.bind(graph, buffers)?,
            plan: Plan::new(graph, graph.slices(), Some(kernels::supports)),
            // SAFETY: the graph's extents are in these buffers, and a pack is mapped read-only.
            memory: unsafe { Bindings::new(graph.views(), |view| buffers.binding(view)) },
            runner: Rc::clone(&self.runner),
        }))
    }
}

impl Executable for CpuExecutable {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    unsafe fn run(&self, segment: &Segment, threads: u16) -> Result<(), Error> {
        let backend = &*self.fallback.backend;
        backend.limit_threads(threads);
        let steps = &self.plan.steps()[segment.steps.clone()];
        for steps in steps.chunk_by(|a, b| a.kernel().is_some() == b.kernel().is_some()) {
            let (kernels, chunk) = (steps.iter().filter_map(Step::kernel), segment.chunk.clone());
            // SAFETY: as the caller promises, and all three fields are of one graph.
            unsafe {
                match steps[0].kernel() {
                    Some(_) => {
                        (self.runner.borrow_mut()).run(kernels, chunk, &self.memory, backend)?
                    }
                    None => self.fallback.run(steps, chunk)?,
                }
            }
        }
        Ok(())
    }
}
