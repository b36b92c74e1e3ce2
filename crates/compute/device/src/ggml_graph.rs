//! A checked topology as ggml's own structures, which point at each other.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use check::Topology;
use ggml_sys::{Graph, HashSet, Op, Tensor};

/// ggml's tensors and nodes. No vector ever grows, so pointers into them survive a move.
#[derive(Debug)]
pub struct GgmlGraph {
    tensors: Vec<Tensor>,
    nodes: Vec<*mut Tensor>,
    /// ggml's hash set of nodes, and their use counts, without which ggml fuses nothing.
    used: Vec<u32>,
    keys: Vec<*mut Tensor>,
    use_counts: Vec<u32>,
}

impl GgmlGraph {
    /// Builds the tensors, without data.
    pub fn new(topology: &Topology) -> Self {
        let checked = topology.tensors();
        let slots = 2 * checked.len() + 1;
        let mut ggml = Self {
            tensors: Vec::with_capacity(checked.len()),
            nodes: Vec::new(),
            used: vec![0; slots.div_ceil(32)],
            keys: vec![null_mut(); slots],
            use_counts: vec![0; slots],
        };
        let first = ggml.tensors.as_mut_ptr();
        let pointer = |number: Option<u16>| {
            number.map_or(null_mut(), |number| first.wrapping_add(number.into()))
        };
        for (number, tensor) in checked.iter().enumerate() {
            // CUDA's fusion assumes that no result overlaps a leaf that has no op.
            let op = if tensor.is_result { Op::Dup } else { tensor.op };
            ggml.tensors.push(Tensor {
                r#type: tensor.layout.r#type as u32,
                ne: tensor.layout.ne,
                nb: tensor.layout.nb,
                op: op as u32,
                op_params: tensor.params,
                flags: tensor.flags,
                src: tensor.src.map(pointer),
                view_src: pointer(tensor.view_src),
                ..Tensor::ZERO
            });
            if tensor.is_node {
                ggml.add_node(first.wrapping_add(number), tensor.uses);
            }
        }
        ggml
    }

    fn add_node(&mut self, node: *mut Tensor, uses: u32) {
        self.nodes.push(node);
        let slot = HashSet::probe(self.keys.len(), node).find(|&slot| self.keys[slot].is_null());
        let slot = slot.expect("the set is at most half full");
        let (word, bit) = HashSet::bit(slot);
        self.used[word] |= bit;
        self.keys[slot] = node;
        self.use_counts[slot] = uses;
    }

    /// A pointer, valid while `self` lives. Nothing else refers to the tensor between ggml calls.
    pub fn tensor(&mut self, number: usize) -> *mut Tensor {
        assert!(number < self.tensors.len());
        self.tensors.as_mut_ptr().wrapping_add(number)
    }

    /// The inverse of [`Self::tensor`].
    pub fn number(&self, tensor: *const Tensor) -> u16 {
        let number = (tensor.addr() - self.tensors.as_ptr().addr()) / size_of::<Tensor>();
        number.try_into().expect("a graph has few enough tensors")
    }

    pub fn nodes(&self) -> &[*mut Tensor] {
        &self.nodes
    }

    /// All the nodes as a graph, which is valid while `self` lives. Its uid is followed by a free one for
    /// each node.
    pub fn graph(&mut self) -> Graph {
        // A back end may trust a uid to mean the same graph, so a guest must not choose it.
        static NEXT_UID: AtomicU64 = AtomicU64::new(1);
        Graph {
            use_counts: self.use_counts.as_mut_ptr(),
            visited_hash_set: HashSet {
                size: self.keys.len(),
                used: self.used.as_mut_ptr(),
                keys: self.keys.as_mut_ptr(),
            },
            uid: NEXT_UID.fetch_add(self.nodes.len() as u64 + 1, Ordering::Relaxed),
            ..Graph::of(&mut self.nodes)
        }
    }
}
