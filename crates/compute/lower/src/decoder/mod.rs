//! A graph that is a whole pass of a dense decoder. The executor runs it, as a [`Model`] and [steps](crate::step).
//!
//! Of the guest's memory that changes only the KV cache and the outputs.

mod cache;
mod parse;
mod steps;
mod trace;

use check::View;
use wire::message::Handle;

pub use self::steps::InputBytes;
pub(crate) use self::trace::heads;
use crate::model::Model;
use crate::step::Cache;

/// Finds the file, and the offset in it, that a view is of.
pub type Locate<'a> = &'a dyn Fn(&View) -> Option<(usize, u64)>;

/// All views are contiguous, and fit each other and the model in type and shape.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Decoder {
    /// It is not yet checked.
    pub model: Model,
    /// The KV cache, and the buffer that it is in.
    pub cache: (Handle, Cache),
    /// An I32 for each token. Like the other indices here, they are data, and not yet checked.
    pub words: View,
    pub batch: Batch,
    /// `None` if the pass only fills the KV cache.
    pub outputs: Option<Outputs>,
}

/// The inputs of every layer's attention.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// The tokens are this many sequences, one after the other, of `per_sequence` each.
    pub sequences: u64,
    pub per_sequence: u64,
    /// An I32 for each token.
    pub positions: View,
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
pub struct Outputs {
    /// I32s that name the tokens that go on after the last attention. There are no more than tokens.
    pub picks: View,
    /// Where the logits go, and the normed vectors that they are made from.
    pub results: [View; 2],
}
