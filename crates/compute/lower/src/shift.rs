//! The graph by which llama.cpp moves cached keys to other positions: a RoPE on each layer's keys, in place.

use check::{Graph, View};
use ggml_sys::{Op, Type};

use crate::Rope;
use crate::decoder::{Locate, heads};
use crate::model::Heads;
use crate::nodes::Nodes;

/// One layer's part of that graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shift {
    /// Contiguous F16, by element, head and cell.
    pub keys: View,
    /// An I32 for each cell.
    pub positions: View,
    /// They are not yet checked.
    pub heads: Heads,
}

impl Shift {
    /// All of a graph's layers, if it does nothing else.
    pub fn all_of(graph: &Graph, locate: Locate) -> Option<Vec<Self>> {
        let (nodes, count) = (Nodes::new(graph), graph.extents().len());
        let shift = |node: usize| {
            let keys = nodes.view(node).filter(|_| nodes.op(node) == Op::Rope)?;
            let (rope, [width, count, cells, cubes]) = (Rope::of(&nodes, node)?, keys.layout.ne);
            let suits = nodes.operand(node, 0)?.coincides(&keys)
                && keys.layout.r#type == Type::F16
                && keys.layout.is_contiguous()
                && rope.positions.extent.size == 4 * cells
                && (2 * rope.rotation.pairs as u64, cubes) == (width, 1);
            Some(Self {
                keys,
                positions: rope.positions,
                heads: heads(&rope, [width, count, count], locate)
                    .ok()
                    .filter(|_| suits)?,
            })
        };
        let all: Option<Vec<_>> = (0..count)
            .filter(|&it| nodes.tensor(it).computes())
            .map(shift)
            .collect();
        all.filter(|all| !all.is_empty())
    }
}
