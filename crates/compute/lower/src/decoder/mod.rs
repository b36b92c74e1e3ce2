//! A whole pass of a dense decoder such as Llama, Mistral or Qwen, as one step.
//!
//! An executor that runs it keeps the intermediates to itself. Of the guest's memory it writes only
//! the KV cache and the outputs.

mod cache;
mod parse;
mod trace;

use check::View;

use crate::Rope;

/// Why a graph is not a [`Decoder`]. The text completes the words "it has".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch(pub &'static str);

/// All views are contiguous, and fit each other in type and shape.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Decoder {
    /// A matrix with a row for each word.
    pub embeddings: View,
    /// An I32 for each token. Like the other indices here, they are data, and not yet checked.
    pub words: View,
    pub batch: Batch,
    pub layers: Vec<Layer>,
    /// `None` if the pass only fills the KV cache. Then the last layer has no `rest`.
    pub outputs: Option<Outputs>,
}

/// What the attention of every layer has in common.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// The tokens are this many sequences, one after the other, of `per_sequence` each.
    pub sequences: u64,
    pub per_sequence: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_width: u64,
    /// It rotates whole heads.
    pub rope: Rope,
    /// An I64 for each token: the row of the cache that takes its key. llama.cpp puts the value in the
    /// same row, so the graph's second list is not read.
    pub rows: View,
    /// F16, by key and token.
    pub mask: View,
    /// I32s, by key and sequence, that name each key's cell, or are negative for none.
    pub cells: Option<View>,
    /// A sequence's cell is the cache's row `first_row + sequence * sequence_rows + cell`.
    pub first_row: u64,
    pub sequence_rows: u64,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    pub norm: Norm,
    /// The queries, keys and values.
    pub projections: [Linear; 3],
    /// The norms on each head of the queries and of the keys, which have one epsilon.
    pub head_norms: Option<[Norm; 2]>,
    /// The KV cache: two tables of F16, with a row for each cell.
    pub cache: [View; 2],
    pub scale: f32,
    pub rest: Option<AfterAttention>,
}

/// The rest of a layer. `out` and `down` are each added to the residual.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AfterAttention {
    pub out: Linear,
    pub norm: Norm,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outputs {
    /// I32s that name the tokens that go on after the last attention. There are no more than tokens.
    pub picks: View,
    pub norm: Norm,
    /// Where the result of `norm` goes.
    pub normed: View,
    pub head: Linear,
    pub logits: View,
}

/// An RMS norm, times a row of F32 gains.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Norm {
    pub gains: View,
    pub epsilon: f32,
}

/// A matrix, and perhaps an F32 for each of its rows.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Linear {
    pub weights: View,
    pub bias: Option<View>,
}

impl Batch {
    pub fn tokens(&self) -> u64 {
        self.sequences * self.per_sequence
    }

    pub fn keys(&self) -> u64 {
        self.mask.layout.ne[0]
    }
}

impl Linear {
    pub fn columns(&self) -> u64 {
        self.weights.layout.ne[0]
    }

    pub fn rows(&self) -> u64 {
        self.weights.layout.ne[1]
    }
}

impl Decoder {
    /// The length of the residual.
    pub fn width(&self) -> u64 {
        self.embeddings.layout.ne[0]
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let layers = self.layers.iter().flat_map(|layer| {
            let rest = layer.rest.iter();
            let rest = rest.flat_map(|it| [&it.out, &it.gate, &it.up, &it.down]);
            layer.projections.iter().chain(rest)
        });
        layers.chain(self.outputs.iter().map(|it| &it.head))
    }
}

pub fn need(holds: bool, otherwise: &'static str) -> Result<(), Mismatch> {
    holds.then_some(()).ok_or(Mismatch(otherwise))
}
