//! What a decode step's inputs mean, and which memory its graph changes.

use check::{Extent, Tensor};
use control::turn::Resource;
use ggml_sys::backend::{USAGE_ANY, USAGE_COMPUTE};
use ggml_sys::{FLAG_OUTPUT, Op, Type};

use super::step::DecodeStep;
use crate::state::State;

/// The most results that a graph may have, as each costs a copy for every token.
const MAX_RESULTS: usize = 8;

#[derive(Debug)]
pub struct GraphEffects {
    /// The kind of each of the step's writes.
    pub inputs: Vec<InputKind>,
    /// What the graph computes for others to read. Its other scratch memory is dead after a run.
    pub results: Vec<Extent>,
    /// The KV cache.
    pub tables: Vec<KvTable>,
    /// Whether the graph reads a table before it stores into it.
    reads_old_rows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputKind {
    /// A token for each row of logits.
    Tokens,
    /// Positions, or cells of the cache.
    Integers,
    /// An attention mask, with this many bytes in an element.
    Mask(usize),
}

/// A tensor of the KV cache, into which the graph stores rows.
#[derive(Debug)]
pub struct KvTable {
    pub extent: Extent,
    pub row_bytes: u64,
    /// The index of the write that holds the row numbers, as 64-bit integers.
    pub input: usize,
}

impl GraphEffects {
    /// Analyses the step's graph. `None` if it is not a decoder's graph on the GPU, or changes more
    /// than the undo log would hold, as a recurrent model's graph does.
    pub fn of(state: &State, step: &DecodeStep) -> Option<Self> {
        let program = state.program(step.run.slot).ok()?;
        let (tensors, extents) = (
            program.checked.topology().tensors(),
            program.checked.extents(),
        );
        let input_at = |number: usize| {
            let extent = extents[number]?;
            let fills = |(to, bytes): &(_, Vec<u8>)| {
                *to == extent.address() && bytes.len() as u64 == extent.size
            };
            let is_given = !tensors[number].is_node;
            step.writes.iter().position(fills).filter(|_| is_given)
        };
        let operand = |tensor: &Tensor, index: usize| tensor.src[index].map(usize::from);

        let logits = state.buffers.extent(step.read.from, step.read.size, true);
        let mut effects = Self {
            inputs: vec![InputKind::Integers; step.writes.len()],
            results: vec![logits.ok()?],
            tables: Vec::new(),
            reads_old_rows: false,
        };
        // What the nodes so far have read of the KV cache, or of other memory without a usage.
        let mut cache_reads = Vec::<Extent>::new();
        let readers = readers(tensors);
        for (number, tensor) in tensors.iter().enumerate() {
            if let Some(input) = input_at(number)
                && let r#type @ (Type::F16 | Type::F32) = tensor.layout.r#type
            {
                effects.inputs[input] = InputKind::Mask(r#type.block_bytes().try_into().ok()?);
            }
            let Some(extent) = extents[number].filter(|_| tensor.is_node) else {
                continue;
            };
            let is_scratch = state.buffers.usage(extent.buffer) == USAGE_COMPUTE;
            if tensor.op == Op::GetRows
                && let Some(input) = operand(tensor, 1).and_then(input_at)
                && let vocabulary = tensors[operand(tensor, 0)?].layout.ne[1]
                && vocabulary.checked_mul(step.writes[input].1.len() as u64) == Some(step.read.size)
            {
                effects.inputs[input] = InputKind::Tokens;
            }
            if tensor.op == Op::SetRows && !is_scratch {
                let ids = operand(tensor, 1)?;
                let [_, rows, 1, 1] = tensor.layout.ne else {
                    return None;
                };
                effects.reads_old_rows |= cache_reads.iter().any(|it| it.overlaps(&extent));
                effects.tables.push(KvTable {
                    extent,
                    row_bytes: tensor.layout.nb[1],
                    input: input_at(ids).filter(|_| {
                        tensors[ids].layout.r#type == Type::I64
                            && tensor.layout.nb[1] * rows == extent.size
                    })?,
                });
            } else if tensor.computes() && !is_scratch {
                return None;
            } else if is_scratch
                && (tensor.flags & FLAG_OUTPUT != 0 || tensor.uses > readers[number])
                && !effects.results.contains(&extent)
            {
                effects.results.push(extent);
            }
            if tensor.computes() {
                let operands = tensor.src.iter().flatten();
                let read = operands.filter_map(|&number| extents[usize::from(number)]);
                cache_reads.extend(read.filter(|it| state.buffers.usage(it.buffer) == USAGE_ANY));
            }
        }
        let on_gpu = |it: &Extent| state.buffers.info_for(Resource::Gpu, it.buffer).is_some();
        let suits = effects.inputs.contains(&InputKind::Tokens)
            && program.mismatch.is_none()
            && (effects.tables.iter()).all(|it| effects.inputs[it.input] == InputKind::Integers)
            && effects.results.len() <= MAX_RESULTS
            && effects.results.iter().all(on_gpu);
        suits.then_some(effects)
    }

    /// Whether running `step` leaves no trace of `predicted`, a step of this graph that has just run.
    /// That is so if only their tokens differ, as both then store the same rows.
    pub fn overwrites(&self, step: &DecodeStep, predicted: &DecodeStep) -> bool {
        let mut writes = (self.inputs.iter()).zip(step.writes.iter().zip(&predicted.writes));
        !self.reads_old_rows
            && step.is_like(predicted)
            && writes.all(|(&input, (real, guess))| input == InputKind::Tokens || real == guess)
    }
}

/// How many times the graph itself reads each tensor.
fn readers(tensors: &[Tensor]) -> Vec<u32> {
    let mut counts = vec![0; tensors.len()];
    for &number in tensors
        .iter()
        .flat_map(|tensor| tensor.src.iter().flatten())
    {
        counts[usize::from(number)] += 1;
    }
    counts
}
