//! Writes graphs as a guest would.

use check::{BufferInfo, Graph, Refusal};
use ggml_sys::{FLAG_COMPUTE, MAX_SRC, Op, Type};
use wire::message::{Address, Handle, Tensor};
use zerocopy::FromZeros;

pub const MEMORY: Handle = Handle(1);
pub const FILE: Handle = Handle(2);
pub const SIZE: u64 = 1 << 32;

pub fn buffers(handle: Handle) -> Option<BufferInfo> {
    match handle {
        MEMORY => Some(BufferInfo {
            size: SIZE,
            writable: true,
            page_offset: 0,
        }),
        FILE => Some(BufferInfo {
            size: SIZE,
            writable: false,
            page_offset: 32,
        }),
        _ => None,
    }
}

/// A graph under construction. Each tensor gets new memory, and can be changed by its index.
#[derive(Clone, Debug, Default)]
pub struct Builder {
    pub tensors: Vec<Tensor>,
    next: u64,
}

impl Builder {
    pub fn leaf(&mut self, r#type: Type, shape: &[u64]) -> u16 {
        let mut ne = [1; 4];
        ne[..shape.len()].copy_from_slice(shape);
        let row = ne[0] / r#type.block_elements() * r#type.block_bytes();
        let nb = [r#type.block_bytes(), row, row * ne[1], row * ne[1] * ne[2]];
        self.tensors.push(Tensor {
            address: Address {
                buffer: MEMORY,
                offset: self.next,
            },
            ne,
            nb,
            r#type: r#type as u32,
            src: [Tensor::ABSENT; MAX_SRC],
            view_src: Tensor::ABSENT,
            ..Tensor::new_zeroed()
        });
        self.next += (nb[3] * ne[3]).next_multiple_of(64);
        self.last()
    }

    pub fn weight(&mut self, r#type: Type, shape: &[u64]) -> u16 {
        let weight = self.leaf(r#type, shape);
        self[weight].address.buffer = FILE;
        weight
    }

    pub fn node(&mut self, op: Op, src: &[u16], r#type: Type, shape: &[u64]) -> u16 {
        let number = self.leaf(r#type, shape);
        let node = &mut self[number];
        (node.op, node.flags, node.is_node) = (op as u32, FLAG_COMPUTE, 1);
        node.src[..src.len()].copy_from_slice(src);
        number
    }

    /// A node with the layout and memory of `target`.
    pub fn in_place(&mut self, op: Op, src: &[u16], target: u16) -> u16 {
        let number = self.node(op, src, Type::F32, &[0]);
        let Tensor {
            address,
            ne,
            nb,
            r#type,
            ..
        } = self[target];
        self[number] = Tensor {
            address,
            ne,
            nb,
            r#type,
            view_src: target,
            ..self[number]
        };
        number
    }

    /// The first `length` elements of each row.
    pub fn head(&mut self, of: u16, length: u64) -> u16 {
        let view = self.in_place(Op::View, &[of], of);
        self[view].ne[0] = length;
        view
    }

    /// A dense view of all of `of`.
    pub fn reshape(&mut self, of: u16, shape: &[u64]) -> u16 {
        let r#type = Type::from_raw(self[of].r#type).unwrap();
        let view = self.node(Op::Reshape, &[of], r#type, shape);
        (self[view].address, self[view].view_src) = (self[of].address, of);
        view
    }

    /// Gives each tensor the use count that ggml would.
    pub fn count_uses(&mut self) {
        let operands = Vec::from_iter(self.tensors.iter().flat_map(|tensor| tensor.src));
        for (number, tensor) in (0..).zip(&mut self.tensors) {
            let uses = operands.iter().filter(|&&operand| operand == number);
            tensor.uses = uses.count().try_into().unwrap();
        }
    }

    pub fn params(&mut self, params: &[i32]) {
        let last = self.last();
        self[last].params[..params.len()].copy_from_slice(params);
    }

    pub fn last(&self) -> u16 {
        (self.tensors.len() - 1).try_into().unwrap()
    }

    pub fn check(&self) -> Result<Graph, Refusal> {
        Graph::check(&self.tensors, buffers)
    }

    /// Asserts that the graph passes, and that after `change` a rule with `words` in it refuses.
    #[track_caller]
    pub fn refuses(&self, words: &str, change: impl FnOnce(&mut Self)) {
        self.check().expect("the base case passes");
        let mut changed = self.clone();
        change(&mut changed);
        let rule = changed
            .check()
            .expect_err("the change is refused")
            .rule
            .to_string();
        assert!(rule.contains(words), "{rule:?} lacks {words:?}");
    }
}

impl std::ops::Index<u16> for Builder {
    type Output = Tensor;

    fn index(&self, number: u16) -> &Tensor {
        &self.tensors[usize::from(number)]
    }
}

impl std::ops::IndexMut<u16> for Builder {
    fn index_mut(&mut self, number: u16) -> &mut Tensor {
        &mut self.tensors[usize::from(number)]
    }
}
