//! A checked graph, compiled and ready to run again and again.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use control::Meter;
use control::turn::{Demand, Resource, Turns};
use lower::{Plan, Section};
use wire::message;

use crate::Error;
use crate::buffers::Buffers;
use crate::compiler::{Compiler, Executable};
use crate::offload::{Choice, Offloaded, Offloader};

#[derive(Debug)]
pub struct Program {
    pub checked: check::Graph,
    source: Box<[message::Tensor]>,
    /// The hardware that the guest has sent the graph to.
    pub resource: Resource,
    /// Why the device runs a graph that its executor should. It completes the words "it has".
    pub mismatch: Option<String>,
    body: Body,
}

#[derive(Debug)]
enum Body {
    Executor(Offloaded, Plan),
    Device(Local),
}

/// A graph that runs in this process.
#[derive(Debug)]
struct Local {
    compiler: Rc<dyn Compiler>,
    /// The executable, and the count of [moves](Buffers::moves) when it was bound to its buffers.
    bound: RefCell<Option<(Box<dyn Executable>, u64)>>,
}

impl Program {
    pub fn new(
        source: &[message::Tensor],
        resource: Resource,
        compiler: &Rc<dyn Compiler>,
        offloader: Option<&mut Offloader>,
        buffers: &Buffers,
        meter: &mut Meter,
    ) -> Result<Self, Error> {
        let start = Instant::now();
        let checked = check::Graph::check(source, |handle| buffers.info_for(resource, handle))?;
        meter.add_checking(start);
        let choice = offloader
            .map(|it| it.choose(&checked, buffers))
            .transpose()?;
        let (body, mismatch) = match choice.unwrap_or(Choice::Device(None)) {
            Choice::Executor(work) => (Body::Executor(work, Plan::whole(&checked)), None),
            Choice::Device(reason) => {
                // A KV cache is fetched from the executor only if the graph is run.
                let are_here = buffers.in_executor().all(|it| !checked.uses(it));
                let executable = are_here.then(|| compiler.compile(&checked, buffers));
                let local = Local {
                    compiler: Rc::clone(compiler),
                    bound: executable
                        .transpose()?
                        .map(|it| (it, buffers.moves()))
                        .into(),
                };
                (Body::Device(local), reason)
            }
        };
        Ok(Self {
            checked,
            source: source.into(),
            resource,
            mismatch,
            body,
        })
    }

    pub fn source(&self) -> &[message::Tensor] {
        &self.source
    }

    pub fn is(&self, source: &[message::Tensor], resource: Resource) -> bool {
        self.resource == resource && *self.source == *source
    }

    /// # Safety
    /// No buffer that the graph [uses](check::Graph::uses) may have been freed.
    pub unsafe fn run(
        &self,
        buffers: &mut Buffers,
        meter: &mut Meter,
        turns: &mut Turns,
    ) -> Result<(), Error> {
        meter.graphs_moved += u64::from(self.mismatch.is_some());
        match &self.body {
            Body::Executor(work, plan) => {
                // The executor may need the very cores that a turn of ours holds.
                turns.end();
                (plan.sections().iter()).try_for_each(|it| check_indices(it, buffers, meter))?;
                work.run(buffers)?;
                count(plan, meter);
                Ok(())
            }
            // SAFETY: as the caller promises.
            Body::Device(local) => unsafe { local.run(&self.checked, buffers, meter, turns) },
        }
    }
}

impl Local {
    /// # Safety
    /// `graph` must be the program's, and none of its buffers have been freed.
    unsafe fn run(
        &self,
        graph: &check::Graph,
        buffers: &mut Buffers,
        meter: &mut Meter,
        turns: &mut Turns,
    ) -> Result<(), Error> {
        for handle in Vec::from_iter(buffers.in_executor().filter(|&it| graph.uses(it))) {
            buffers.move_to_device(handle)?;
        }
        let mut bound = self.bound.borrow_mut();
        let (executable, _) = match bound.take().filter(|it| it.1 == buffers.moves()) {
            Some(current) => bound.insert(current),
            None => bound.insert((self.compiler.compile(graph, buffers)?, buffers.moves())),
        };
        let (plan, resource) = (executable.plan(), self.compiler.backend().resource());
        for section in plan.sections() {
            check_indices(section, buffers, meter)?;
            let mut last = None;
            while !plan.is_done(section, last.as_ref()) {
                let budget = turns.acquire(resource, Demand::default(), || buffers.finish());
                let segment = last.insert(plan.next_segment(section, last.as_ref(), budget));
                // SAFETY: the section's indices have passed, the buffers are alive and have not moved since
                // they were bound, and as we borrow them mutably no reference into them exists.
                unsafe { executable.run(segment, turns.threads().try_into().unwrap_or(u16::MAX)) }?;
                turns.spend(segment.bytes);
            }
        }
        count(plan, meter);
        meter.bytes_read = meter.bytes_read.saturating_add(plan.bytes());
        Ok(())
    }
}

fn check_indices(section: &Section, buffers: &mut Buffers, meter: &mut Meter) -> Result<(), Error> {
    let start = Instant::now();
    for indices in &section.indices {
        indices.check(&buffers.bytes(indices.extent()))?;
    }
    meter.add_checking(start);
    if let Some(remote) = buffers.remote() {
        remote.forget_writes();
    }
    Ok(())
}

fn count(plan: &Plan, meter: &mut Meter) {
    if plan.tokens() > Meter::STEP_TOKENS {
        meter.prompt_tokens = meter.prompt_tokens.saturating_add(plan.tokens());
    }
    meter.kernel_steps += plan.kernels() as u64;
    meter.engine_steps += (plan.steps().len() - plan.kernels()) as u64;
}
