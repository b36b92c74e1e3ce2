//! Runs programs, and keeps the scratch memory that they share.

use std::rc::Rc;

use check::{View, to_usize};
use lower::{Decoder, Mismatch};
use zerocopy::IntoBytes;

use crate::arguments::Address;
use crate::module::Module;
use crate::schedule::{Command, Schedule};
use crate::{CacheShift, Context, Error, Image, Memory, limits};

/// Scratch memory grows by this much at once, as growing waits for the GPU.
const SCRATCH_STEP: usize = 16 << 20;

/// A decoder, bound to the GPU's memory.
#[derive(Debug)]
pub struct Program {
    pub(crate) decoder: Decoder,
    /// By tensor number.
    pub(crate) addresses: Vec<Address>,
}

#[derive(Debug)]
pub struct Runner {
    context: Rc<Context>,
    module: Module,
    scratch: Memory,
    /// The last program. Its phases are still in `scratch`.
    last: Option<(Rc<Program>, Schedule)>,
}

impl Program {
    /// `addresses` has each tensor of the decoder's graph, in buffers that are aligned to 16 bytes.
    pub fn new(decoder: Decoder, addresses: Vec<Address>) -> Result<Self, Mismatch> {
        limits::check(&decoder)?;
        Ok(Self { decoder, addresses })
    }

    pub(crate) fn address<'a>(&self, view: impl Into<Option<&'a View>>) -> Address {
        view.into().map_or(0, |view| self.addresses[view.tensor])
    }
}

impl Runner {
    pub fn new(context: Rc<Context>, image: Image) -> Result<Self, Error> {
        Ok(Self {
            module: Module::load(&context, image)?,
            scratch: context.allocate(SCRATCH_STEP)?,
            last: None,
            context,
        })
    }

    /// Queues a program.
    ///
    /// # Safety
    /// The decoder's indices must have passed their check. Its buffers must live until the stream has
    /// finished, and be followed by 64 readable bytes.
    pub unsafe fn run(&mut self, program: &Rc<Program>) -> Result<(), Error> {
        let schedule = match self.last.take() {
            Some((last, schedule)) if Rc::ptr_eq(&last, program) => schedule,
            _ => self.schedule(program)?,
        };
        for command in &schedule.commands {
            // SAFETY: as the caller promises, and the schedule was made for this scratch memory.
            unsafe {
                match command {
                    Command::Launch(launch) => self.module.launch(&self.context, launch),
                    Command::Reset(range) => {
                        let len = to_usize(range.end - range.start);
                        self.context
                            .fill(self.in_scratch(range.start), u8::MAX, len)
                    }
                }
            }?;
        }
        self.last = Some((Rc::clone(program), schedule));
        Ok(())
    }

    /// Queues a shift.
    ///
    /// # Safety
    /// Its buffers must live until the stream has finished.
    pub unsafe fn shift(&self, shift: &CacheShift) -> Result<(), Error> {
        // SAFETY: as the caller promises, and the launches are of checked views.
        (shift.0.iter()).try_for_each(|it| unsafe { self.module.launch(&self.context, it) })
    }

    fn schedule(&mut self, program: &Program) -> Result<Schedule, Error> {
        let base = self.scratch.base().addr() as Address;
        let schedule = Schedule::new(program, &self.context, self.module.image, base);
        let needed = to_usize(schedule.scratch_bytes);
        if needed > self.scratch.len() {
            self.context.finish()?;
            // The old memory goes first, as there may be no room for both.
            self.scratch = self.context.allocate(1)?;
            self.scratch = self
                .context
                .allocate(needed.next_multiple_of(SCRATCH_STEP))?;
            return self.schedule(program);
        }
        let (to, phases) = (
            self.in_scratch(schedule.phases_at),
            schedule.phases.as_bytes(),
        );
        // SAFETY: the schedule has left room there.
        unsafe { self.context.copy(to, phases.as_ptr(), phases.len()) }?;
        Ok(schedule)
    }

    fn in_scratch(&self, address: Address) -> *mut u8 {
        self.scratch.base().with_addr(to_usize(address))
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // A fault has been reported already.
        let _ = self.context.finish();
    }
}
