//! Attention over a KV cache.
//!
//! Where a sequence's cells lie depends on what else the server has held, so no sum over cells may
//! depend on their order. The scores are all computed first. Then their exponentials, and the
//! weighted values, are rounded to fixed point and summed as integers.

/// Covers `count` vectors with runs of 4, and then of 1. `body` gets each run's start and length.
macro_rules! in_runs {
    ($count:expr, |$first:ident, $length:ident| $body:expr) => {
        let whole = $count / 4;
        for $first in (0..whole).map(|run| 4 * run) {
            const $length: usize = 4;
            $body;
        }
        for $first in 4 * whole..$count {
            const $length: usize = 1;
            $body;
        }
    };
}

mod blocks;
mod cache;
mod scores;
mod values;

use std::ops::Range;

use check::to_usize;
use ggml_sys::Type;
use lower::Attention;

use self::blocks::Blocks;
use crate::memory::{Bindings, Tensor};
use crate::simd::{LANES, Lanes, Simd, Vectorized};
use crate::{BadIndex, Context};

/// The most pairs of a query and a head in one task, and the most bytes of their scores.
const MAX_ROWS: usize = 32;
const MAX_SCORES: usize = 8 << 20;

#[derive(Debug, Default)]
pub struct Scratch {
    blocks: Blocks,
    decoded: Vec<[Lanes; LANES]>,
    /// For each row, its query, and later its sum of values.
    vectors: Vec<Lanes>,
    /// For each block and row, its scores, and later their exponentials.
    scores: Vec<Lanes>,
    /// For each row, the factor that makes its exponentials add up to 1.
    normalizers: Vec<f32>,
}

pub fn supports(step: &Attention) -> bool {
    [step.keys, step.values]
        .iter()
        .all(|it| matches!(it.layout.r#type, Type::F16 | Type::Q8_0))
}

pub fn run(
    context: &mut Context,
    step: &Attention,
    chunk: Option<Range<u64>>,
) -> Result<(), BadIndex> {
    let Context { isa, memory, .. } = *context;
    let operands = Operands::new(step, memory);
    operands.check_cells()?;
    let [_, queries, heads, sequences] = operands.queries.ne;
    let queries = chunk.map_or(0..queries, |it| to_usize(it.start)..to_usize(it.end));

    // Rows that share a KV head go together, so that it is decoded once for them all. With room to
    // spare, a task takes neighbouring heads, which are neighbours in memory.
    let rows = (MAX_SCORES / (size_of::<f32>() * operands.key_count)).clamp(1, MAX_ROWS);
    let tile = (rows / operands.group).clamp(1, queries.len());
    let tiles = queries.len().div_ceil(tile);
    let wanted = context.leader.threads().div_ceil(tiles * sequences);
    let span = match (rows / tile).min(heads.div_ceil(wanted)) {
        span if span > 2 * operands.group => span - span % operands.group,
        span => span,
    };
    let spans = heads.div_ceil(span);
    context
        .leader
        .for_each(sequences * spans * tiles, 1, |numbers, scratch| {
            for number in numbers {
                // The last queries of a prompt see the most keys, so they go first.
                let query = queries.start + (tiles - 1 - number % tiles) * tile;
                let head = number / tiles % spans * span;
                let task = Task {
                    operands: &operands,
                    sequence: number / tiles / spans,
                    queries: query..queries.end.min(query + tile),
                    heads: head..heads.min(head + span),
                };
                isa.run((task, &mut scratch.attention));
            }
        });
    Ok(())
}

struct Operands<'a> {
    step: &'a Attention,
    queries: Tensor<'a>,
    keys: Tensor<'a>,
    values: Tensor<'a>,
    cells: Option<Tensor<'a>>,
    mask: Option<Tensor<'a>>,
    sinks: Option<&'a [f32]>,
    result: Tensor<'a>,
    key_count: usize,
    /// How many heads share a KV head.
    group: usize,
}

impl<'a> Operands<'a> {
    fn new(step: &'a Attention, memory: &'a Bindings) -> Self {
        let (queries, keys) = (memory.tensor(&step.queries), memory.tensor(&step.keys));
        Self {
            step,
            queries,
            keys,
            values: memory.tensor(&step.values),
            cells: step.cells.map(|view| memory.tensor(&view)),
            mask: step.mask.map(|view| memory.tensor(&view)),
            sinks: step.sinks.map(|view| memory.tensor(&view).elements([0; 3])),
            result: memory.tensor(&step.result),
            key_count: to_usize(step.key_count()),
            group: queries.ne[2] / keys.ne[2],
        }
    }

    fn check_cells(&self) -> Result<(), BadIndex> {
        let Some(cells) = &self.cells else {
            return Ok(());
        };
        for sequence in 0..cells.ne[1] {
            for key in 0..cells.ne[0] {
                cells.index([sequence, 0, 0], key, self.keys.ne[1], i64::MIN..0)?;
            }
        }
        Ok(())
    }
}

/// Some queries and heads of one sequence. Its rows are each query of each head in turn.
struct Task<'a> {
    operands: &'a Operands<'a>,
    sequence: usize,
    queries: Range<usize>,
    heads: Range<usize>,
}

impl Task<'_> {
    fn rows(&self) -> usize {
        self.queries.len() * self.heads.len()
    }

    fn kv_heads(&self) -> Range<usize> {
        self.heads.start / self.operands.group..self.heads.end.div_ceil(self.operands.group)
    }

    /// The task's heads that read `kv_head`, counted from the task's first head.
    #[inline(always)]
    fn heads_of(&self, kv_head: usize) -> Range<usize> {
        let (Range { start, end }, group) = (self.heads.clone(), self.operands.group);
        (kv_head * group).max(start) - start..((kv_head + 1) * group).min(end) - start
    }

    /// Whether only one row reads each KV head, which is then not worth decoding first.
    fn reads_once(&self) -> bool {
        self.queries.len() * self.operands.group == 1
    }

    /// The offset of the sequence's cells in the keys or the values.
    fn start_in(&self, cache: &Tensor) -> usize {
        cache.offset([
            0,
            0,
            self.sequence / (self.operands.queries.ne[3] / cache.ne[3]),
        ])
    }
}

impl Vectorized for (Task<'_>, &mut Scratch) {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (task, scratch) = self;
        scratch.blocks.find(&task);
        scratch.scores.resize(
            scratch.scores.len().max(scratch.blocks.len() * task.rows()),
            Lanes::default(),
        );
        let peaks = scores::compute(s, &task, scratch);
        scores::exponentiate(s, &task, scratch, &peaks);
        values::sum(s, &task, scratch);
    }
}
