//! Products of weights with one input.
//!
//! First the threads take the input's rows through its pipeline, and quantise them. Then they claim
//! pairs of strips of weights. A strip is multiplied by a slab of rows that stays in the L2 cache.

mod routes;
mod strips;

use std::ops::Range;

use lower::{Product, Projection};
use zerocopy::IntoBytes;

use self::routes::Routes;
pub use self::strips::Scratch;
use self::strips::WorkItems;
use crate::inputs::Form;
use crate::memory::{Bytes, Tensor};
use crate::pipeline::RowCursor;
use crate::simd::{Simd, Vectorized};
use crate::{BadIndex, Context, Format, rows};

/// The most bytes of input in a slab.
const SLAB_BYTES: usize = 256 << 10;
/// The fewest multiplications that are worth handing to another thread.
const GRAIN: usize = 1 << 16;

/// The data that all threads of a step read.
#[derive(Debug, Default)]
pub struct SharedInputs {
    /// The input in each [`Form`], or nothing if no weights need that form.
    inputs: [Vec<u32>; Form::ALL.len()],
    routes: Routes,
}

pub fn supports(step: &Projection) -> bool {
    formats(step).all(|format| format.is_some())
}

fn formats(step: &Projection) -> impl Iterator<Item = Option<Format>> {
    let weights =
        |it: &Product| [Some(it.weights), it.gate].map(|it| it.map(|it| it.layout.r#type));
    step.products
        .iter()
        .flat_map(weights)
        .flatten()
        .map(Format::of)
}

pub fn run(
    context: &mut Context,
    step: &Projection,
    shared: &mut SharedInputs,
) -> Result<(), BadIndex> {
    let Context { isa, memory, .. } = *context;
    let input = memory.tensor(&step.input.input);
    let row_bytes = Form::ALL.map(|form| {
        let is_needed = formats(step).flatten().any(|format| format.input == form);
        usize::from(is_needed) * form.row_bytes(input.ne[0])
    });
    let slab = (SLAB_BYTES / row_bytes.iter().sum::<usize>())
        .max(1)
        .next_multiple_of(8);
    match &step.experts {
        Some(experts) => {
            let planes = |it: &Product| memory.tensor(&it.weights).ne[2];
            let limit = step.products.iter().map(planes).min().unwrap_or(0);
            shared
                .routes
                .by_expert(&memory.tensor(experts), limit, input.ne[1], slab)?;
        }
        None => shared.routes.in_order(input.rows(), slab),
    }

    for (buffer, bytes) in shared.inputs.iter_mut().zip(row_bytes) {
        let words = input.rows() * bytes / size_of::<u32>();
        buffer.resize(buffer.len().max(words), 0);
    }
    let outs = shared
        .inputs
        .each_mut()
        .map(|buffer| Bytes::of(buffer.as_mut_bytes()));
    context
        .leader
        .for_each(input.rows(), rows::GRAIN / input.ne[0], |rows, scratch| {
            let cursor = RowCursor::new(&step.input, memory, &mut scratch.pipeline);
            isa.run(Convert {
                cursor,
                input,
                rows,
                outs,
                row_bytes,
            });
        });

    let inputs = std::array::from_fn(|form| {
        &shared.inputs[form].as_bytes()[..input.rows() * row_bytes[form]]
    });
    let strips = WorkItems::new(isa, memory, step, inputs, &shared.routes);
    let grain = GRAIN / (2 * Format::ROWS * input.ne[0] * input.rows().min(slab));
    (context.leader).for_each(strips.count(), grain, |items, scratch| {
        strips.run(items, &mut scratch.project)
    });
    Ok(())
}

struct Convert<'a> {
    cursor: RowCursor<'a>,
    input: Tensor<'a>,
    rows: Range<usize>,
    outs: [Bytes<'a>; Form::ALL.len()],
    row_bytes: [usize; Form::ALL.len()],
}

impl Vectorized for Convert<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        for number in self.rows {
            let row = self.cursor.run(s, self.input.row(number));
            for ((form, out), bytes) in Form::ALL.into_iter().zip(self.outs).zip(self.row_bytes) {
                // SAFETY: the buffer is borrowed for this loop, and only this thread has this row.
                form.convert(s, row, unsafe { out.get_mut(number * bytes, bytes) });
            }
        }
    }
}
