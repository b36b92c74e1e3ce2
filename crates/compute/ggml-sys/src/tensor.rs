//! Tensors and graphs, from `ggml.h` and `ggml-impl.h`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::Type;
use crate::backend::Buffer;

pub const MAX_DIMS: usize = 4;
pub const MAX_SRC: usize = 10;
/// The size of an op's parameters, in 32-bit words.
pub const MAX_OP_PARAMS: usize = 16;

pub const FLAG_INPUT: u32 = 1;
pub const FLAG_OUTPUT: u32 = 2;
/// A node without this flag is on a branch that was not taken, and is skipped.
pub const FLAG_COMPUTE: u32 = 16;

/// `struct ggml_tensor`. Enums stay numbers here, since C may hold any value in one.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tensor {
    pub r#type: u32,
    pub buffer: *mut Buffer,
    /// Elements in each dimension. Signed in C, and never negative.
    pub ne: [u64; MAX_DIMS],
    /// Bytes between neighbours in each dimension.
    pub nb: [u64; MAX_DIMS],
    pub op: u32,
    pub op_params: [i32; MAX_OP_PARAMS],
    pub flags: u32,
    pub src: [*mut Tensor; MAX_SRC],
    pub view_src: *mut Tensor,
    pub view_offs: u64,
    pub data: *mut c_void,
    pub name: [c_char; 64],
    pub extra: *mut c_void,
    pub padding: [c_char; 8],
}

impl Tensor {
    pub const ZERO: Self = Self {
        r#type: 0,
        buffer: null_mut(),
        ne: [0; MAX_DIMS],
        nb: [0; MAX_DIMS],
        op: 0,
        op_params: [0; MAX_OP_PARAMS],
        flags: 0,
        src: [null_mut(); MAX_SRC],
        view_src: null_mut(),
        view_offs: 0,
        data: null_mut(),
        name: [0; 64],
        extra: null_mut(),
        padding: [0; 8],
    };

    /// The tensor's size in bytes, as `ggml_nbytes` counts it. `None` for an unknown type.
    pub fn span(&self) -> Option<u64> {
        let r#type = Type::from_raw(self.r#type)?;
        if self.ne.contains(&0) {
            return Some(0);
        }
        let mut blocks = self.ne;
        blocks[0] = blocks[0].div_ceil(r#type.block_elements());
        let last: u64 = blocks
            .into_iter()
            .zip(self.nb)
            .map(|(n, stride)| (n - 1) * stride)
            .sum();
        Some(last + r#type.block_bytes())
    }
}

/// `struct ggml_hash_set`: open addressing, keyed by a tensor's address.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HashSet {
    pub size: usize,
    /// A bit for each slot.
    pub used: *mut u32,
    pub keys: *mut *mut Tensor,
}

impl HashSet {
    /// The slots in which ggml looks for `tensor`, in order, in a set of `size` slots.
    pub fn probe(size: usize, tensor: *const Tensor) -> impl Iterator<Item = usize> {
        let first = (tensor.addr() >> 4).checked_rem(size).unwrap_or(0);
        (first..size).chain(0..first)
    }

    /// The word of `used` that holds a slot's bit, and the bit.
    pub const fn bit(slot: usize) -> (usize, u32) {
        (slot / 32, 1 << (slot % 32))
    }
}

/// `struct ggml_cgraph`.
#[derive(Debug)]
#[repr(C)]
pub struct Graph {
    pub size: c_int,
    pub n_nodes: c_int,
    pub n_leafs: c_int,
    pub nodes: *mut *mut Tensor,
    pub grads: *mut *mut Tensor,
    pub grad_accs: *mut *mut Tensor,
    pub leafs: *mut *mut Tensor,
    /// How many nodes read each tensor, by its slot in `visited_hash_set`. Fusion depends on it.
    pub use_counts: *mut u32,
    pub visited_hash_set: HashSet,
    pub order: u32,
    /// An id that two graphs share only if they are the same graph. Zero promises nothing.
    pub uid: u64,
}

impl Graph {
    /// A graph of `nodes` without use counts or a uid. It is valid while `nodes` is.
    pub fn of(nodes: &mut [*mut Tensor]) -> Self {
        Self {
            size: 0,
            n_nodes: nodes
                .len()
                .try_into()
                .expect("a graph has few enough nodes"),
            n_leafs: 0,
            nodes: nodes.as_mut_ptr(),
            grads: null_mut(),
            grad_accs: null_mut(),
            leafs: null_mut(),
            use_counts: null_mut(),
            visited_hash_set: HashSet {
                size: 0,
                used: null_mut(),
                keys: null_mut(),
            },
            order: 0,
            uid: 0,
        }
    }
}

/// `struct ggml_custom_op_params`: the parameters of a custom op.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CustomParams {
    /// Each thread calls this with the node, its own index, the thread count and `userdata`.
    pub fun: unsafe extern "C" fn(*mut Tensor, c_int, c_int, *mut c_void),
    pub n_tasks: c_int,
    pub userdata: *mut c_void,
}

/// The `n_tasks` that means one task for each thread.
pub const N_TASKS_MAX: c_int = -1;
