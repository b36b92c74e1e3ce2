//! A checked graph, compiled and ready to run again and again.

use std::rc::Rc;
use std::time::Instant;

use control::Meter;
use control::turn::Work;
use wire::message;

use crate::Error;
use crate::buffers::Buffers;
use crate::executor::{Executable, Executor};
use crate::turn::Turns;

#[derive(Debug)]
pub struct Program {
    pub checked: check::Graph,
    source: Box<[message::Tensor]>,
    executable: Box<dyn Executable>,
    pub executor: Rc<dyn Executor>,
}

impl Program {
    pub fn new(
        source: &[message::Tensor],
        executor: &Rc<dyn Executor>,
        buffers: &Buffers,
        meter: &mut Meter,
    ) -> Result<Self, Error> {
        let start = Instant::now();
        let checked = check::Graph::check(source, |handle| {
            buffers.info_for(executor.backend(), handle)
        })?;
        meter.add_checking(start);
        Ok(Self {
            executable: executor.compile(&checked, buffers)?,
            checked,
            source: source.into(),
            executor: Rc::clone(executor),
        })
    }

    pub fn source(&self) -> &[message::Tensor] {
        &self.source
    }

    pub fn is(&self, source: &[message::Tensor], executor: &Rc<dyn Executor>) -> bool {
        Rc::ptr_eq(&self.executor, executor) && *self.source == *source
    }

    /// # Safety
    /// No buffer that the graph [uses](check::Graph::uses) may have been freed.
    pub unsafe fn run(
        &self,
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
                let budget = turns.acquire(self.executor.resource(), work, || buffers.finish());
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
