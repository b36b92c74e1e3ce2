//! Runs a pipeline on each row, and stores the rows in a tensor or in the KV cache.

use std::ops::Range;

use ggml_sys::Type;
use half::f16;
use lower::{Output, Rows};
use zerocopy::IntoBytes;

use crate::inputs::quantize;
use crate::memory::{Bindings, Tensor};
use crate::pipeline::RowCursor;
use crate::simd::{LANES, Lanes, Simd, Vectorized, unpad};
use crate::{BadIndex, Context};

/// The fewest elements that are worth handing to another thread.
pub const GRAIN: usize = 4096;

pub fn run(context: &mut Context, step: &Rows) -> Result<(), BadIndex> {
    let Context { isa, memory, .. } = *context;
    let input = memory.tensor(&step.pipeline.input);
    let mut grain = GRAIN / input.ne[0];
    if let Output::Cache { table, cells } = &step.output
        && !is_rising(&memory.tensor(cells), memory.tensor(table).ne[1])?
    {
        // Two rows may go to one cell, so one thread writes them all, in order.
        grain = usize::MAX;
    }
    context
        .leader
        .for_each(input.rows(), grain, |rows, scratch| {
            let cursor = RowCursor::new(&step.pipeline, memory, &mut scratch.pipeline);
            isa.run(Store {
                step,
                memory,
                cursor,
                rows,
            });
        });
    Ok(())
}

/// Checks that each cell is under `limit`, and returns whether the cells strictly increase.
fn is_rising(cells: &Tensor, limit: usize) -> Result<bool, BadIndex> {
    let (mut last, mut is_rising) = (None, true);
    for column in 0..cells.ne[0] {
        let cell = cells.index([0; 3], column, limit, 0..0)?;
        is_rising &= std::mem::replace(&mut last, cell) < cell;
    }
    Ok(is_rising)
}

struct Store<'a> {
    step: &'a Rows,
    memory: &'a Bindings,
    cursor: RowCursor<'a>,
    rows: Range<usize>,
}

impl Vectorized for Store<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let input = self.memory.tensor(&self.step.pipeline.input);
        let width = input.ne[0];
        for number in self.rows {
            let index = input.row(number);
            let row = self.cursor.run(s, index);
            let (target, offset) = match &self.step.output {
                Output::Tensor(result) => {
                    let result = self.memory.tensor(result);
                    (result, result.offset(index))
                }
                Output::Cache { table, cells } => {
                    let table = self.memory.tensor(table);
                    let (cell, column) =
                        (number * width / table.ne[0], number * width % table.ne[0]);
                    let cell = self.memory.tensor(cells).integer([0; 3], cell);
                    let cell = usize::try_from(cell).expect("it was checked");
                    (table, table.offset([cell, 0, 0]) + table.bytes_for(column))
                }
            };
            // SAFETY: a result is writable and its rows share no bytes. Only this thread stores this
            // row, and as the step is sound, no other reads it.
            let out = unsafe { target.bytes.get_mut(offset, target.bytes_for(width)) };
            encode(s, target.r#type, row, out);
        }
    }
}

#[inline(always)]
fn encode<S: Simd>(s: S, r#type: Type, row: &[Lanes], out: &mut [u8]) {
    match r#type {
        Type::F16 => {
            for (lanes, out) in row.iter().zip(out.as_chunks_mut::<2>().0.chunks_mut(LANES)) {
                unpad(zerocopy::transmute!(s.store_halves(s.load(&lanes.0))), out);
            }
        }
        Type::Q8_0 => {
            for (values, out) in row
                .as_chunks::<2>()
                .0
                .iter()
                .zip(out.as_chunks_mut::<34>().0)
            {
                let (codes, scale) = quantize(s, values);
                out[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
                out[2..].copy_from_slice(codes.as_bytes());
            }
        }
        _ => out.copy_from_slice(&row.as_bytes()[..out.len()]),
    }
}
