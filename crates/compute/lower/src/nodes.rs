//! The questions that matchers ask of a graph.

use check::{Graph, Tensor, View};
use ggml_sys::{FLAG_OUTPUT, Op, Type};

/// A matched kernel, and the tensor numbers of the nodes that it computes.
pub struct Match<K> {
    pub kernel: K,
    pub nodes: Vec<usize>,
}

impl<K> Match<K> {
    pub fn map<T>(self, wrap: fn(K) -> T) -> Match<T> {
        let (kernel, nodes) = (wrap(self.kernel), self.nodes);
        Match { kernel, nodes }
    }
}

/// A checked graph, with how often each tensor is read.
pub struct Nodes<'a> {
    graph: &'a Graph,
    readers: Vec<u32>,
}

impl<'a> Nodes<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let tensors = graph.topology().tensors();
        let mut readers = vec![0; tensors.len()];
        for &operand in tensors.iter().flat_map(|it| it.src.iter().flatten()) {
            readers[usize::from(operand)] += 1;
        }
        Self { graph, readers }
    }

    pub fn tensor(&self, number: usize) -> &'a Tensor {
        &self.graph.topology().tensors()[number]
    }

    pub fn op(&self, node: usize) -> Op {
        self.tensor(node).op
    }

    pub fn float_param(&self, node: usize, number: usize) -> f32 {
        f32::from_bits(self.tensor(node).params[number].cast_unsigned())
    }

    pub fn source(&self, node: usize, slot: usize) -> Option<usize> {
        self.tensor(node).src[slot].map(usize::from)
    }

    pub fn view(&self, tensor: usize) -> Option<View> {
        self.graph.view(tensor)
    }

    pub fn operand(&self, node: usize, slot: usize) -> Option<View> {
        self.view(self.source(node, slot)?)
    }

    /// A tensor whose rows are arrays of F32.
    pub fn floats(&self, tensor: usize) -> Option<View> {
        let is_floats = |it: &View| it.layout.r#type == Type::F32 && it.layout.has_packed_rows();
        self.view(tensor).filter(is_floats)
    }

    /// An operand whose rows are as long as the result's. The checker ensures that they broadcast.
    pub fn row_operand(&self, node: usize, slot: usize) -> Option<View> {
        let width = self.tensor(node).layout.ne[0];
        (self.floats(self.source(node, slot)?)).filter(|it| it.layout.ne[0] == width)
    }

    /// Whether a tensor is read exactly `reads` times, here or elsewhere, and never by the guest.
    fn is_private(&self, number: usize, reads: usize) -> bool {
        let tensor = self.tensor(number);
        tensor.flags & FLAG_OUTPUT == 0
            && [tensor.uses, self.readers[number]].map(|count| count as usize) == [reads; 2]
    }

    /// Whether nothing but this graph's nodes reads a tensor.
    pub fn stays_inside(&self, number: usize) -> bool {
        self.is_private(number, self.readers[number] as usize)
    }

    /// Whether a node's result need not be stored, by a step that holds `reads` of its readers.
    /// A node that works in place changes another tensor, which may live on.
    pub fn is_intermediate(&self, node: usize, reads: usize) -> bool {
        self.is_private(node, reads) && self.tensor(node).view_src.is_none()
    }

    /// Whether `tensor` is all of `node`'s elements in their order, through views with one reader.
    pub fn is_reshape_of(&self, mut tensor: usize, node: usize) -> bool {
        /// More views than llama.cpp stacks.
        const MAX_VIEWS: usize = 4;
        let whole = |it| self.view(it).filter(|it| it.layout.is_contiguous());
        let Some((outer, inner)) = whole(tensor).zip(whole(node)) else {
            return false;
        };
        for _ in 0..MAX_VIEWS {
            let is_view = matches!(self.op(tensor), Op::View | Op::Reshape);
            if is_view && self.is_private(tensor, 1) {
                tensor = self.source(tensor, 0).unwrap_or(tensor);
            }
        }
        tensor == node && (outer.extent, outer.layout.r#type) == (inner.extent, inner.layout.r#type)
    }

    /// Whether two nodes compute the same in either order.
    pub fn commute(&self, a: usize, b: usize) -> bool {
        let disturbs = |writer: usize, other: usize| {
            let operands = self.tensor(other).src.into_iter().flatten();
            let touched = operands.map(usize::from).chain([other]);
            let mut touched = touched.filter_map(|it| self.view(it));
            (self.view(writer)).is_some_and(|result| touched.any(|it| it.overlaps(&result)))
        };
        !disturbs(a, b) && !disturbs(b, a)
    }
}
