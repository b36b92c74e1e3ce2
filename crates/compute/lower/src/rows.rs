//! Chains of ops that work on each row alone: norms, sums, RoPE, and the write to the KV cache.

use check::View;
use ggml_sys::{Op, Type};

use crate::Rope;
use crate::nodes::{Match, Nodes};

/// Bounds the row that a thread keeps in its scratch space.
const MAX_WIDTH: u64 = 1 << 18;
/// Bounds the list of cells that is checked before a write to the cache.
const MAX_CELLS: u64 = 1 << 24;
const MAX_OPS: usize = 8;
const SWIGLU: i32 = 2;

/// A step that runs a pipeline, and stores its rows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rows {
    pub pipeline: Pipeline,
    pub output: Output,
}

/// Rows of F32, and what is done to each in turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pipeline {
    pub input: View,
    pub ops: Vec<RowOp>,
}

/// An op on one row. An operand has F32 rows of the same length, which broadcast.
#[derive(Clone, Debug)]
pub enum RowOp {
    Add(View),
    Multiply(View),
    /// SiLU, and then the product with the operand.
    Gate(View),
    RmsNorm {
        epsilon: f32,
    },
    Rope(Rope),
}

#[derive(Clone, Debug)]
pub enum Output {
    /// F32, in the shape of the input.
    Tensor(View),
    /// The rows, laid end to end, fill whole rows of `table`: one for each integer in `cells`.
    /// Those integers are data, and not yet checked.
    Cache { table: View, cells: View },
}

impl Pipeline {
    /// The views from which the pipeline reads only the current row.
    pub(crate) fn elementwise(&self) -> impl Iterator<Item = &View> {
        let operands = self.ops.iter().filter_map(|op| match op {
            RowOp::Add(view) | RowOp::Multiply(view) | RowOp::Gate(view) => Some(view),
            RowOp::RmsNorm { .. } | RowOp::Rope(_) => None,
        });
        operands.chain([&self.input])
    }

    /// The other views that the pipeline reads.
    pub(crate) fn tables(&self) -> impl Iterator<Item = &View> {
        let ropes = self.ops.iter().filter_map(|op| match op {
            RowOp::Rope(rope) => Some(rope),
            _ => None,
        });
        ropes.flat_map(|rope| rope.divisors.iter().chain([&rope.positions]))
    }

    pub(crate) fn reading(nodes: &Nodes, tensor: usize) -> Option<Self> {
        let input = nodes.floats(tensor)?;
        (input.layout.ne[0] <= MAX_WIDTH).then_some(Self {
            input,
            ops: Vec::new(),
        })
    }

    /// The longest chain at the start of `pending`. It has one op for each node, and may have none.
    pub(crate) fn longest(nodes: &Nodes, pending: &[usize]) -> Option<Self> {
        let mut last = nodes.source(pending[0], 0)?;
        let mut pipeline = Self::reading(nodes, last)?;
        for &node in pending.iter().take(MAX_OPS) {
            let follows = nodes.source(node, 0) == Some(last)
                && (pipeline.ops.is_empty() || nodes.is_intermediate(last, 1));
            let Some(op) = row_op(nodes, node).filter(|_| follows) else {
                break;
            };
            pipeline.ops.push(op);
            last = node;
        }
        Some(pipeline)
    }

    fn shortened(&self, length: usize) -> Self {
        Self {
            input: self.input,
            ops: self.ops[..length].to_vec(),
        }
    }
}

pub(crate) fn is_swiglu(nodes: &Nodes, node: usize) -> bool {
    nodes.op(node) == Op::Glu && nodes.tensor(node).params[0] == SWIGLU
}

fn row_op(nodes: &Nodes, node: usize) -> Option<RowOp> {
    nodes.floats(node)?;
    let operand = || nodes.row_operand(node, 1);
    match nodes.op(node) {
        Op::Add => operand().map(RowOp::Add),
        Op::Mul => operand().map(RowOp::Multiply),
        Op::Glu if is_swiglu(nodes, node) => operand().map(RowOp::Gate),
        Op::RmsNorm => Some(RowOp::RmsNorm {
            epsilon: nodes.float_param(node, 0),
        }),
        Op::Rope => Rope::of(nodes, node).map(RowOp::Rope),
        _ => None,
    }
}

/// The ways to run the start of `pending` as a [`Rows`], the longest first.
pub(crate) fn matches(nodes: &Nodes, pending: &[usize]) -> impl Iterator<Item = Match<Rows>> {
    Pipeline::longest(nodes, pending)
        .into_iter()
        .flat_map(move |longest| {
            let length = longest.ops.len();
            let cached = cache(nodes, &longest, pending).map(|output| (length, length + 1, output));
            let stored = (1..=length).rev().filter_map(|length| {
                let result = nodes.floats(pending[length - 1])?;
                Some((length, length, Output::Tensor(result)))
            });
            (cached.into_iter().chain(stored)).map(move |(ops, count, output)| Match {
                kernel: Rows {
                    pipeline: longest.shortened(ops),
                    output,
                },
                nodes: pending[..count].to_vec(),
            })
        })
}

/// The write to the cache that follows the pipeline's nodes, if one does.
fn cache(nodes: &Nodes, pipeline: &Pipeline, pending: &[usize]) -> Option<Output> {
    let (chain, rest) = pending.split_at(pipeline.ops.len());
    let node = *rest.first().filter(|&&it| nodes.op(it) == Op::SetRows)?;
    let (table, cells) = (nodes.view(node)?, nodes.operand(node, 1)?);
    let from = nodes.source(node, 0)?;
    let is_fed = (chain.last())
        .is_none_or(|&last| nodes.is_intermediate(last, 1) && nodes.is_reshape_of(from, last));
    let (width, r#type) = (pipeline.input.layout.ne[0], table.layout.r#type);
    let fits = matches!(r#type, Type::F16 | Type::Q8_0)
        && table.layout.ne[2..] == [1, 1]
        && table.layout.ne[0].is_multiple_of(width)
        && width.is_multiple_of(r#type.block_elements())
        && cells.layout.has_packed_rows()
        && cells.layout.ne[0] <= MAX_CELLS;
    (is_fed && fits).then_some(Output::Cache { table, cells })
}
