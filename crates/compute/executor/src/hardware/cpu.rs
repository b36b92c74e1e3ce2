//! Passes on our CPU kernels, from the mapped files.

use std::ops::Range;

use check::{View, to_usize};
use control::turn::{Resource, Turns};
use ggml_sys::Type;
use kernels::{Binding, Bindings, Format, Isa, Runner};
use lower::model::{Heads, need};
use lower::pass::{Pass as Lowered, Source};
use lower::{CheckedModel, Mismatch, Piece};
use weights::{Region, Weights, range};
use zerocopy::FromBytes;

use super::pool::Pool;
use super::{Buffer, Hardware, Pass};
use crate::Error;
use crate::batcher::PassSize;
use crate::protocol::Answer;

#[derive(Debug)]
pub struct Cpu {
    files: Vec<Weights>,
    runner: Runner,
    pool: Pool,
    scratch: Region,
}

impl Cpu {
    pub fn new(files: Vec<Weights>, threads: u16) -> Result<Self, Error> {
        Ok(Self {
            files,
            runner: Runner::new(Isa::best().ok_or(Error::NoKernels)?, threads.into()),
            pool: Pool::new(threads.into())?,
            scratch: Region::zeroed(0)?,
        })
    }

    /// Puts a pass's inputs and its tokens' embeddings into the scratch memory.
    fn prepare(
        &mut self,
        model: &CheckedModel,
        pieces: &[Piece],
        pass: &Lowered,
    ) -> Result<(), Error> {
        let (inputs, needed) = (&pass.tensors.inputs, to_usize(pass.tensors.scratch_bytes));
        if self.scratch.bytes().len() < needed {
            self.scratch = Region::zeroed(needed.next_power_of_two()).map_err(Error::NoMemory)?;
        }
        let scratch = self.scratch.bytes_mut();
        scratch[..inputs.len()].copy_from_slice(inputs);
        let (table, layout) = (model.embeddings, model.embeddings.layout());
        let format = Format::of(layout.r#type).expect("the model has been checked");
        let rows = &self.files[table.file].region.bytes()[to_usize(table.offset)..];
        let embedded = <[f32]>::mut_from_bytes(&mut scratch[range(pass.embedded.extent)]);
        let embedded = embedded
            .expect("it is aligned")
            .chunks_mut(to_usize(table.columns));
        let row_bytes = to_usize(layout.nb[1]);
        for (token, out) in pieces.iter().flat_map(|it| it.tokens).zip(embedded) {
            format.unpack(&rows[token.word as usize * row_bytes..][..row_bytes], out);
        }
        Ok(())
    }

    fn bind(&self, source: Source, view: &View) -> Binding {
        let (base, packed) = match source {
            Source::Scratch => (self.scratch.base(), None),
            Source::Cache(address) => (
                std::ptr::with_exposed_provenance_mut(to_usize(address)),
                None,
            ),
            Source::File(number) => {
                let file = &self.files[number];
                (
                    file.region.base(),
                    file.strips(view.extent.offset, &view.layout),
                )
            }
        };
        Binding {
            data: base.wrapping_add(to_usize(view.extent.offset)),
            packed: packed.map(std::ptr::from_ref),
        }
    }
}

impl Hardware for Cpu {
    fn describe(&self) -> Result<Answer, Error> {
        Ok(Answer::Nothing)
    }

    /// From 128 tokens on a pass is as fast for each as it gets. With 8 it takes about as long as two steps.
    fn pass_size(&self) -> PassSize {
        PassSize {
            tokens: 128,
            chunk: 8,
            multiply_adds: 1 << 37,
        }
    }

    fn check(&self, model: &CheckedModel) -> Result<(), Mismatch> {
        let has_kernel = |raw| Type::from_raw(raw).and_then(Format::of).is_some();
        let are_known = model.matrices().all(|it| has_kernel(it.r#type));
        need(are_known, "weights of a type that has no kernel")
    }

    fn allocate(&self, size: usize) -> Result<Option<Box<dyn Buffer>>, Error> {
        Ok(Region::zeroed(size).ok().map(|it| Box::new(it) as _))
    }

    unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) -> Result<(), Error> {
        // SAFETY: as the caller promises.
        unsafe { to.copy_from_nonoverlapping(from, len) };
        Ok(())
    }

    unsafe fn fill(&self, to: *mut u8, value: u8, len: usize) -> Result<(), Error> {
        // SAFETY: as the caller promises.
        unsafe { to.write_bytes(value, len) };
        Ok(())
    }

    unsafe fn shift(&mut self, _: &Heads, _: *mut u8, _: &[i32]) -> Result<(), Error> {
        Err(Mismatch("a shift, which on a CPU the device does").into())
    }

    fn finish(&self) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn run(&mut self, pass: &Pass, turns: &mut Turns) -> Result<(), Error> {
        let (demand, outputs) = (pass.demand, &pass.outputs);
        let (model, pieces) = (pass.model, &pass.pieces);
        let pass = Lowered::new(model, pieces);
        self.prepare(model, pieces, &pass)?;
        let tensors = &pass.tensors.all;
        let bind = |view: &View| self.bind(tensors[view.tensor].0, view);
        // SAFETY: each view was checked against the size of its source, and a pack is mapped read-only.
        let memory = unsafe { Bindings::new(tensors.iter().map(|it| Some(it.1)), bind) };
        let mut steps = &pass.steps[..];
        while !steps.is_empty() {
            let (budget, mut cost) = (turns.acquire(Resource::Cpu, demand, || ()), 0);
            let last = steps.iter().position(|step| {
                cost += step.cost;
                cost > budget
            });
            let segment;
            (segment, steps) = steps.split_at(last.map_or(steps.len(), |it| it + 1));
            self.pool.limit(
                turns
                    .threads()
                    .min(demand.threads)
                    .try_into()
                    .unwrap_or(usize::MAX),
            );
            let kernels = segment.iter().map(|it| &it.kernel);
            // SAFETY: the caller keeps the caches alive, and nothing else uses them or the scratch memory.
            let outcome = unsafe { self.runner.run(kernels, None, &memory, &self.pool) };
            outcome.expect("the steps' rows have been checked");
            turns.spend(segment.iter().map(|it| it.bytes).sum());
        }
        let mut skipped = 0;
        for (view, len) in pass.outputs.iter().flatten().zip(model.output_parts()) {
            for (part, to) in self.scratch.bytes()[range(view.extent)]
                .chunks(len)
                .zip(outputs)
            {
                // SAFETY: the caller has given room for both parts, in a mailbox.
                unsafe { to.add(skipped).copy_from_nonoverlapping(part.as_ptr(), len) };
            }
            skipped += len;
        }
        Ok(())
    }
}

impl Buffer for Region {
    fn base(&self) -> *mut u8 {
        self.base()
    }

    fn size(&self) -> usize {
        self.bytes().len()
    }

    fn clear(&mut self) -> Result<(), Error> {
        Ok(self.clear()?)
    }

    fn touched(&self) -> Vec<Range<usize>> {
        platform::touched_pages(self.bytes())
    }
}
