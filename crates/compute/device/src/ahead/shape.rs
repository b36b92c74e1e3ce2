//! What a step's inputs mean, and what its graph leaves behind.

use check::{Place, Tensor};
use ggml_sys::backend::USAGE_COMPUTE;
use ggml_sys::{FLAG_OUTPUT, Op, Type};

use super::step::Step;
use crate::state::State;

/// Each costs a copy for every token.
const MAX_RESULTS: usize = 8;

#[derive(Debug)]
pub struct Shape {
    /// One for each of the step's writes.
    pub inputs: Vec<Input>,
    /// What the graph computes for others to read. Its other scratch is dead once it has run.
    pub results: Vec<Place>,
    /// The KV cache.
    pub tables: Vec<Table>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {
    /// One for each row of logits.
    Tokens,
    /// Positions, or cells of the cache.
    Integers,
    /// An attention mask, with elements of so many bytes.
    Mask(usize),
}

/// A tensor into which the graph stores rows.
#[derive(Debug)]
pub struct Table {
    pub place: Place,
    pub row_bytes: u64,
    /// The write that holds the rows' numbers, as 64-bit integers.
    pub input: usize,
}

impl Shape {
    /// `None` if the graph is not a decoder's on the card, or changes more than an undo would hold,
    /// as a recurrent model's does.
    pub fn of(state: &State, step: &Step) -> Option<Self> {
        let program = state.program(step.run.slot).ok()?;
        let (tensors, places) = (
            program.checked.outline().tensors(),
            program.checked.places(),
        );
        let input_at = |number: usize| {
            let place = places[number]?;
            let fills = |(to, bytes): &(_, Vec<u8>)| {
                *to == place.address() && bytes.len() as u64 == place.size
            };
            let is_given = !tensors[number].is_node;
            step.writes.iter().position(fills).filter(|_| is_given)
        };
        let operand = |tensor: &Tensor, index: usize| tensor.src[index].map(usize::from);

        let logits = state.buffers.place(step.read.from, step.read.size, true);
        let mut shape = Self {
            inputs: vec![Input::Integers; step.writes.len()],
            results: vec![logits.ok()?],
            tables: Vec::new(),
        };
        let readers = readers(tensors);
        for (number, tensor) in tensors.iter().enumerate() {
            if let Some(input) = input_at(number)
                && let r#type @ (Type::F16 | Type::F32) = tensor.layout.r#type
            {
                shape.inputs[input] = Input::Mask(r#type.block_bytes().try_into().ok()?);
            }
            let Some(place) = places[number].filter(|_| tensor.is_node) else {
                continue;
            };
            let is_scratch = state.buffers.record(place.buffer)?.usage() == USAGE_COMPUTE;
            if tensor.op == Op::GetRows
                && let Some(input) = operand(tensor, 1).and_then(input_at)
                && let vocabulary = tensors[operand(tensor, 0)?].layout.ne[1]
                && vocabulary.checked_mul(step.writes[input].1.len() as u64) == Some(step.read.size)
            {
                shape.inputs[input] = Input::Tokens;
            }
            if tensor.op == Op::SetRows && !is_scratch {
                let ids = operand(tensor, 1)?;
                let [_, rows, 1, 1] = tensor.layout.ne else {
                    return None;
                };
                shape.tables.push(Table {
                    place,
                    row_bytes: tensor.layout.nb[1],
                    input: input_at(ids).filter(|_| {
                        tensors[ids].layout.r#type == Type::I64
                            && tensor.layout.nb[1] * rows == place.size
                    })?,
                });
            } else if tensor.computes() && !is_scratch {
                return None;
            } else if is_scratch
                && (tensor.flags & FLAG_OUTPUT != 0 || tensor.uses > readers[number])
                && !shape.results.contains(&place)
            {
                shape.results.push(place);
            }
        }
        let on_card = |place: &Place| {
            let backend = program.executor.backend();
            backend.is_card() && state.buffers.info_for(backend, place.buffer).is_some()
        };
        let suits = shape.inputs.contains(&Input::Tokens)
            && shape.results.len() <= MAX_RESULTS
            && shape.results.iter().all(on_card);
        suits.then_some(shape)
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
