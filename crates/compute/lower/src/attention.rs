//! Attention over a KV cache.

use check::View;
use ggml_sys::Op;

use crate::nodes::{Match, Nodes};

/// Bounds on the scores and the sums that a thread keeps in its scratch space.
const MAX_KEYS: u64 = 1 << 22;
const MAX_WIDTH: u64 = 1 << 11;

/// A step that computes `softmax(scale · Q·K + mask) · V` for each query, head and sequence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention {
    /// F32, by width, query, head and sequence.
    pub queries: View,
    /// By width, cell, head and sequence. Consecutive query heads share a head, as do sequences.
    pub keys: View,
    /// Like `keys`, except for the type and the width.
    pub values: View,
    /// I32s, by key and sequence, that name each key's cell, or are negative for none. They are
    /// data, and not yet checked. Without them the keys are all the cells.
    pub cells: Option<View>,
    /// F16, by key, query, 1 and sequence. Sequences broadcast.
    pub mask: Option<View>,
    /// For each head, the F32 score of a further key whose value is zero.
    pub sinks: Option<View>,
    /// Dense F32, by width, head, query and sequence.
    pub result: View,
    pub scale: f32,
    /// The soft cap. If it is not 0, `tanh` squashes the scores to lie within it.
    pub cap: f32,
    /// If above 0, each head scales the mask by its own ALiBi slope.
    pub max_bias: f32,
}

impl Attention {
    pub fn key_count(&self) -> u64 {
        (self.cells).map_or(self.keys.layout.ne[1], |cells| cells.layout.ne[0])
    }
}

pub(crate) fn matches(nodes: &Nodes, node: usize) -> Option<Match<Attention>> {
    if nodes.op(node) != Op::FlashAttnExt {
        return None;
    }
    let operand = |slot| nodes.operand(node, slot);
    let attention = Attention {
        queries: operand(0)?,
        keys: operand(1)?,
        values: operand(2)?,
        mask: operand(3),
        sinks: operand(4),
        cells: operand(5),
        result: nodes.view(node)?,
        scale: nodes.float_param(node, 0),
        max_bias: nodes.float_param(node, 1),
        cap: nodes.float_param(node, 2),
    };
    let (keys, values) = (attention.keys.layout.ne, attention.values.layout.ne);
    let suits = keys[2..] == values[2..]
        && keys[0].max(values[0]) <= MAX_WIDTH
        && attention.key_count() <= MAX_KEYS
        && attention.mask.is_none_or(|mask| mask.layout.ne[2] == 1);
    suits.then(|| Match {
        kernel: attention,
        nodes: vec![node],
    })
}
