//! A checked graph, compiled and ready to run again and again.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use control::Meter;
use control::turn::{Resource, Work};
use lower::Mismatch;
use wire::message;

use crate::Error;
use crate::buffers::Buffers;
use crate::executor::{Executable, Executor};
use crate::mirror::Mirror;
use crate::turn::Turns;

#[derive(Debug)]
pub struct Program {
    pub checked: check::Graph,
    source: Box<[message::Tensor]>,
    executable: Box<dyn Executable>,
    /// The hardware that the guest has sent the graph to.
    pub resource: Resource,
    /// For a graph that the CPU runs in place of the GPU: the memory that it runs on, and why.
    mirror: Option<(RefCell<Mirror>, Mismatch)>,
}

impl Program {
    pub fn new(
        source: &[message::Tensor],
        executor: &dyn Executor,
        cpu: &Rc<dyn Executor>,
        buffers: &Buffers,
        meter: &mut Meter,
    ) -> Result<Self, Error> {
        let (start, resource) = (Instant::now(), executor.resource());
        let checked = check::Graph::check(source, |handle| buffers.info_for(resource, handle))?;
        meter.add_checking(start);
        let (executable, mirror) = match executor.compile(&checked, buffers) {
            Err(Error::NoDecoder(reason)) => {
                let copies = buffers.empty_copies(cpu.backend(), |it| checked.uses(it))?;
                let executable = cpu.compile(&checked, &copies)?;
                (
                    executable,
                    Some((Mirror::new(&checked, copies).into(), reason)),
                )
            }
            compiled => (compiled?, None),
        };
        Ok(Self {
            checked,
            source: source.into(),
            executable,
            resource,
            mirror,
        })
    }

    pub fn source(&self) -> &[message::Tensor] {
        &self.source
    }

    pub fn is(&self, source: &[message::Tensor], resource: Resource) -> bool {
        self.resource == resource && *self.source == *source
    }

    /// Why the CPU runs the graph in place of the GPU, if it does.
    pub fn mismatch(&self) -> Option<Mismatch> {
        self.mirror.as_ref().map(|it| it.1)
    }

    /// # Safety
    /// No buffer that the graph [uses](check::Graph::uses) may have been freed.
    pub unsafe fn run(
        &self,
        buffers: &mut Buffers,
        meter: &mut Meter,
        turns: &mut Turns,
    ) -> Result<(), Error> {
        let Some((mirror, _)) = &self.mirror else {
            // SAFETY: as the caller promises.
            return unsafe { self.run_on(self.resource, buffers, meter, turns) };
        };
        meter.graphs_moved += 1;
        // SAFETY: the executable is bound to the mirror's buffers, which live as long as it does.
        let compute = |copies: &mut _| unsafe { self.run_on(Resource::Cpu, copies, meter, turns) };
        mirror.borrow_mut().run(buffers, compute)
    }

    /// # Safety
    /// The executable must be bound to `buffers`, of which none that it uses has been freed.
    unsafe fn run_on(
        &self,
        resource: Resource,
        buffers: &mut Buffers,
        meter: &mut Meter,
        turns: &mut Turns,
    ) -> Result<(), Error> {
        let plan = self.executable.plan();
        let mut work = Work {
            bytes: plan.bytes(),
            tokens: plan.tokens(),
        };
        for section in plan.sections() {
            let start = Instant::now();
            for indices in &section.indices {
                indices.check(&buffers.bytes(indices.extent()))?;
            }
            meter.add_checking(start);
            if let Some(gpu) = buffers.gpu() {
                gpu.forget_writes();
            }
            let mut last = None;
            while !plan.is_done(section, last.as_ref()) {
                let budget = turns.acquire(resource, work, || buffers.finish());
                let segment = last.insert(plan.next_segment(section, last.as_ref(), budget));
                // SAFETY: the section's indices have passed, the caller keeps the buffers alive, and
                // as we borrow them mutably no reference into them exists.
                unsafe { self.executable.run(segment, turns.threads()) }?;
                turns.spend(segment.bytes);
                work.bytes = work.bytes.saturating_sub(segment.bytes);
            }
        }
        if work.tokens > Meter::STEP_TOKENS {
            meter.prompt_tokens = meter.prompt_tokens.saturating_add(work.tokens);
        }
        meter.kernel_steps += plan.kernels() as u64;
        meter.engine_steps += (plan.steps().len() - plan.kernels()) as u64;
        meter.bytes_read = meter.bytes_read.saturating_add(plan.bytes());
        Ok(())
    }
}
