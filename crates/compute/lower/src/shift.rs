//! The graph by which llama.cpp moves cached keys to other positions: a RoPE on each layer's keys, in place.

use check::{Graph, View};
use ggml_sys::{Op, Type};

use crate::Rope;
use crate::nodes::Nodes;

/// One layer's part of that graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shift {
    /// Contiguous F16, by element, head and cell.
    pub keys: View,
    /// It rotates whole heads, and has a position for each cell.
    pub rope: Rope,
}

impl Shift {
    /// All of a graph's layers, if it does nothing else.
    pub fn all_of(graph: &Graph) -> Option<Vec<Self>> {
        let (nodes, count) = (Nodes::new(graph), graph.extents().len());
        let shift = |node: usize| {
            let keys = nodes.view(node).filter(|_| nodes.op(node) == Op::Rope)?;
            let (rope, [width, .., cubes]) = (Rope::of(&nodes, node)?, keys.layout.ne);
            let suits = nodes.operand(node, 0)?.coincides(&keys)
                && keys.layout.r#type == Type::F16
                && keys.layout.is_contiguous()
                && (2 * rope.pairs as u64, cubes) == (width, 1);
            suits.then_some(Self { keys, rope })
        };
        let all: Option<Vec<_>> = (0..count)
            .filter(|&it| nodes.tensor(it).computes())
            .map(shift)
            .collect();
        all.filter(|all| !all.is_empty())
    }
}
