//! Encodes ggml's tensors, which point at each other, as the wire's numbered tensors.

use ggml_sys::{FLAG_COMPUTE, Graph, HashSet, MAX_OP_PARAMS, MAX_SRC, Op, Tensor};
use rustc_hash::FxHashMap;
use wire::message::{self, Address, MAX_TENSORS};

use crate::{buffer, fatal};

const ABSENT: u16 = message::Tensor::ABSENT;

#[derive(Default)]
pub struct Encoder {
    tensors: Vec<message::Tensor>,
    numbers: FxHashMap<usize, u16>,
}

impl Encoder {
    /// Encodes a graph's nodes in order, each after the leaves that it is the first to use. Another
    /// part's results are leaves here. `is_placed` says whether the tensors have memory yet.
    ///
    /// # Safety
    /// `graph` and all its tensors must be alive.
    pub unsafe fn graph(&mut self, graph: &Graph, is_placed: bool) -> &[message::Tensor] {
        self.tensors.clear();
        self.numbers.clear();
        // SAFETY: all pointers here lead to parts of the graph, which the caller keeps alive.
        unsafe {
            for &pointer in &*nodes(graph) {
                let tensor = &*pointer;
                // ggml leaves a view of the guest's own memory wherever it stood among the nodes.
                if is_placed
                    && Op::from_raw(tensor.op).is_some_and(Op::is_empty)
                    && buffer::address(tensor) == Address::NONE
                {
                    self.push(
                        pointer,
                        message::Tensor {
                            ne: [0, 1, 1, 1],
                            is_node: 1,
                            ..leaf(tensor)
                        },
                    );
                    continue;
                }
                let mut node = self.located(tensor);
                node.uses = use_count(graph, pointer);
                for (number, &src) in node.src.iter_mut().zip(&tensor.src) {
                    *number = self.number(src);
                }
                self.push(pointer, as_node(node, tensor));
            }
        }
        &self.tensors
    }

    /// The addresses of the last graph's tensors, by number.
    pub fn addresses(&self) -> Vec<usize> {
        let mut addresses = vec![0; self.tensors.len()];
        self.numbers
            .iter()
            .for_each(|(&address, &number)| addresses[usize::from(number)] = address);
        addresses
    }

    /// Encodes one node after its operands, omitting whatever differs between equivalent nodes.
    ///
    /// # Safety
    /// The operands of `tensor` must be alive.
    pub unsafe fn query(&mut self, tensor: &Tensor) -> &[message::Tensor] {
        self.tensors.clear();
        let mut node = message::Tensor {
            flags: FLAG_COMPUTE,
            ..as_node(leaf(tensor), tensor)
        };
        let mut count = 0;
        for (number, &src) in node.src.iter_mut().zip(&tensor.src) {
            // SAFETY: the caller keeps the operands alive.
            if let Some(src) = unsafe { src.as_ref() } {
                self.tensors.push(leaf(src));
                *number = count;
                count += 1;
            }
        }
        self.tensors.push(node);
        &self.tensors
    }

    /// # Safety
    /// `pointer` must be null or a live tensor.
    unsafe fn number(&mut self, pointer: *const Tensor) -> u16 {
        // SAFETY: as the caller promises.
        let Some(tensor) = (unsafe { pointer.as_ref() }) else {
            return ABSENT;
        };
        if let Some(&number) = self.numbers.get(&pointer.addr()) {
            return number;
        }
        // SAFETY: the tensor is alive.
        let leaf = unsafe { self.located(tensor) };
        self.push(pointer, leaf)
    }

    /// # Safety
    /// The buffer of `tensor` and the tensor that it views must be alive, if it has them.
    unsafe fn located(&mut self, tensor: &Tensor) -> message::Tensor {
        // SAFETY: as the caller promises.
        let (address, view_src) =
            unsafe { (buffer::address(tensor), self.number(tensor.view_src)) };
        message::Tensor {
            address,
            view_src,
            op: tensor.op,
            flags: tensor.flags,
            ..leaf(tensor)
        }
    }

    fn push(&mut self, pointer: *const Tensor, tensor: message::Tensor) -> u16 {
        let number = u16::try_from(self.tensors.len())
            .ok()
            .filter(|&number| usize::from(number) < MAX_TENSORS);
        let number = number.unwrap_or_else(|| {
            fatal(format_args!(
                "a graph is over the limit of {MAX_TENSORS} tensors"
            ))
        });
        self.tensors.push(tensor);
        self.numbers.insert(pointer.expose_provenance(), number);
        number
    }
}

fn leaf(tensor: &Tensor) -> message::Tensor {
    message::Tensor {
        address: Address::NONE,
        ne: tensor.ne,
        nb: tensor.nb,
        params: [0; MAX_OP_PARAMS],
        r#type: tensor.r#type,
        op: 0,
        flags: 0,
        uses: 0,
        src: [ABSENT; MAX_SRC],
        view_src: ABSENT,
        is_node: 0,
    }
}

fn as_node(leaf: message::Tensor, tensor: &Tensor) -> message::Tensor {
    message::Tensor {
        op: tensor.op,
        params: tensor.op_params,
        is_node: 1,
        ..leaf
    }
}

pub fn nodes(graph: &Graph) -> *mut [*mut Tensor] {
    std::ptr::slice_from_raw_parts_mut(graph.nodes, graph.n_nodes.try_into().unwrap_or(0))
}

/// # Safety
/// `graph` must be alive.
unsafe fn use_count(graph: &Graph, tensor: *mut Tensor) -> u32 {
    let set = &graph.visited_hash_set;
    for slot in HashSet::probe(set.size, tensor) {
        let (word, bit) = HashSet::bit(slot);
        // SAFETY: all three arrays have room for `set.size` slots, and a used slot is initialised.
        unsafe {
            if *set.used.add(word) & bit == 0 {
                break;
            }
            if *set.keys.add(slot) == tensor {
                return *graph.use_counts.add(slot);
            }
        }
    }
    0
}
