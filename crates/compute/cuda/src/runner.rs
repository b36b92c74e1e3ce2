//! Runs passes, and keeps the weights and the memory that they share.

use std::rc::Rc;

use check::to_usize;
use lower::model::Heads;
use lower::{CheckedModel, Piece};
use zerocopy::IntoBytes;

use crate::arguments::{Address, Files, Rope, Shift, narrow};
use crate::module::{Kernel, Launch, Module};
use crate::schedule::{Command, Program, Schedule};
use crate::tables::{Shape, Tables};
use crate::{Context, Error, Image, Memory};

/// Memory grows by this much at once, as growing waits for the GPU.
const GROWTH: usize = 4 << 20;
/// The readable bytes after a file, as kernels read up to 512 elements past a quantised row.
const SLACK: usize = 4096;

#[derive(Debug)]
pub struct Runner {
    context: Rc<Context>,
    module: Module,
    /// The one copy of each of the model's files, and its address.
    files: (Vec<Memory>, Vec<Address>),
    scratch: Option<Memory>,
    tables: Option<Memory>,
    /// Pinned memory of the host, for the tables.
    staging: Option<Memory>,
    /// The last pass's schedule. Its phases are still in `scratch`.
    last: Option<(Rc<CheckedModel>, Shape, Schedule)>,
}

impl Runner {
    pub fn new(context: Rc<Context>, image: Image) -> Result<Self, Error> {
        Ok(Self {
            module: Module::load(&context, image)?,
            files: Default::default(),
            scratch: None,
            tables: None,
            staging: None,
            last: None,
            context,
        })
    }

    /// Copies the next of the model's files to the GPU. `release` is told of each part that is done.
    pub fn load(
        &mut self,
        file: &[u8],
        release: impl Fn(std::ops::Range<usize>),
    ) -> Result<(), Error> {
        const PART: usize = 16 << 20;
        const LINE: usize = 128;
        let memory = self.context.allocate(LINE + file.len() + SLACK)?;
        // A GGUF file ends with its tensors, which are whole cache lines but for a few.
        let skew = (LINE - file.len() % LINE) / 32 * 32;
        let start = memory.base().wrapping_add(skew);
        // SAFETY: the memory is ours, has room, and is kept until the stream has finished.
        unsafe {
            self.context.fill(start.add(file.len()), 0, SLACK)?;
            for (at, part) in (0..).step_by(PART).zip(file.chunks(PART)) {
                self.context
                    .copy(start.add(at), part.as_ptr(), part.len())?;
                release(at..at + part.len());
            }
        }
        self.files.0.push(memory);
        self.files.1.push(address(start));
        self.context.finish()
    }

    /// Runs one pass. `outputs` has an address for each token that has an output, which is copied there.
    ///
    /// # Safety
    /// `model` must have been checked for the loaded files, and by [`crate::check`]. `pieces` must have been
    /// checked for it, be in buffers of the GPU that are alive, and have from 1 to 32,768 tokens. Each of
    /// `outputs` must have room.
    pub unsafe fn run(
        &mut self,
        model: &Rc<CheckedModel>,
        pieces: &[Piece],
        outputs: &[*mut u8],
    ) -> Result<(), Error> {
        let (context, tables) = (Rc::clone(&self.context), Tables::new(pieces));
        let (shape, table_bytes) = (tables.shape, tables.bytes());
        assert_eq!(outputs.len(), shape.picks as usize);
        let staging = grow(
            &context,
            &mut self.staging,
            table_bytes,
            Context::allocate_pinned,
        )?;
        self.last.take_if(|_| is_short(&self.tables, table_bytes));
        let on_gpu = grow(&context, &mut self.tables, table_bytes, Context::allocate)?;
        let schedule = match self.last.take() {
            Some((last, its_shape, schedule)) if Rc::ptr_eq(&last, model) && its_shape == shape => {
                schedule
            }
            _ => self.schedule(model, shape, address(on_gpu))?,
        };
        // SAFETY: as the caller promises. The memory has just been given room, the schedule was made for it,
        // and the stream has not used the staging memory since the last pass.
        unsafe {
            staging.copy_from(tables.at(address(on_gpu)).as_ptr(), table_bytes);
            context.copy(on_gpu, staging, table_bytes)?;
            for command in &schedule.commands {
                match command {
                    Command::Launch(launch) => self.module.launch(&context, launch)?,
                    Command::Reset(range) => context.fill(
                        pointer(range.start),
                        u8::MAX,
                        to_usize(range.end - range.start),
                    )?,
                }
            }
            let (mut from, mut skipped) = (pointer(schedule.outputs_at), 0);
            for len in model.output_parts() {
                for to in outputs {
                    context.copy(to.add(skipped), from, len)?;
                    from = from.wrapping_add(len);
                }
                skipped += len;
            }
        }
        self.last = Some((Rc::clone(model), shape, schedule));
        context.finish()
    }

    /// Rotates a table's keys once more, each cell's by its own position.
    ///
    /// # Safety
    /// `heads` must have been checked for the loaded files, and by [`crate::check_heads`]. `keys` must be a
    /// table of theirs on the GPU, with a cell for each of `positions`, of which there is at least one.
    pub unsafe fn shift(
        &mut self,
        heads: &Heads,
        keys: Address,
        positions: &[i32],
    ) -> Result<(), Error> {
        let (context, bytes) = (&self.context, positions.as_bytes());
        self.last = None;
        let on_gpu = grow(context, &mut self.tables, bytes.len(), Context::allocate)?;
        let arguments = Shift {
            rope: Rope::new(heads, Files(&self.files.1)),
            keys,
            positions: address(on_gpu),
            heads: heads.kv_count,
            head_width: narrow(heads.width),
            is_interleaved: heads.rotation.is_interleaved.into(),
        };
        let launch = Launch {
            kernel: Kernel::Shift,
            grid: [narrow(positions.len() as u64), 1],
            shared_bytes: 0,
            arguments: arguments.as_bytes().into(),
        };
        // SAFETY: as the caller promises, and the tables have room for the positions.
        unsafe {
            context.copy(on_gpu, bytes.as_ptr(), bytes.len())?;
            self.module.launch(context, &launch)
        }
    }

    fn schedule(
        &mut self,
        model: &CheckedModel,
        shape: Shape,
        tables: Address,
    ) -> Result<Schedule, Error> {
        let program = Program {
            model,
            files: Files(&self.files.1),
            shape,
            tables,
            scratch: self.scratch.as_ref().map_or(0, |it| address(it.base())),
        };
        let schedule = Schedule::new(program, &self.context, self.module.image);
        let needed = to_usize(schedule.scratch_bytes);
        if is_short(&self.scratch, needed) {
            grow(&self.context, &mut self.scratch, needed, Context::allocate)?;
            return self.schedule(model, shape, tables);
        }
        let phases = schedule.phases.as_bytes();
        // SAFETY: the schedule has left room there.
        unsafe { (self.context).copy(pointer(schedule.phases_at), phases.as_ptr(), phases.len()) }?;
        Ok(schedule)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // A fault has been reported already.
        let _ = self.context.finish();
    }
}

fn is_short(memory: &Option<Memory>, len: usize) -> bool {
    memory.as_ref().is_none_or(|it| it.len() < len)
}

/// Gives `memory` room for `len` bytes, and returns its start. Its contents may be lost.
fn grow(
    context: &Rc<Context>,
    memory: &mut Option<Memory>,
    len: usize,
    allocate: fn(&Rc<Context>, usize) -> Result<Memory, Error>,
) -> Result<*mut u8, Error> {
    if is_short(memory, len) {
        context.finish()?;
        // The old memory goes first, as there may be no room for both.
        *memory = None;
        *memory = Some(allocate(context, len.next_multiple_of(GROWTH))?);
    }
    Ok(memory.as_ref().expect("it is not short").base())
}

fn address(pointer: *mut u8) -> Address {
    pointer.expose_provenance() as Address
}

fn pointer(address: Address) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(to_usize(address))
}
