//! Runs ggml's attention on one [chunk](lower::Segment::chunk) of its queries.

use std::ops::Range;

use ggml_sys::Tensor;

/// The operands that have a row for each query.
const QUERY: usize = 0;
const MASK: usize = 3;

/// Calls `run` with a node that computes just `queries`. It reads and writes only parts of what
/// `node` does.
///
/// # Safety
/// `node` must have its operands alive, and `queries` be a chunk that a plan has cut from it.
pub unsafe fn with<T>(node: &Tensor, queries: Range<u64>, run: impl FnOnce(*mut Tensor) -> T) -> T {
    let part = |mut tensor: Tensor, axis: usize| {
        let skipped = usize::try_from(queries.start * tensor.nb[axis]).expect("it lies in memory");
        tensor.data = tensor.data.wrapping_byte_add(skipped);
        tensor.ne[axis] = queries.end - queries.start;
        tensor
    };
    let mut chunk = part(*node, 2);
    // SAFETY: as the caller promises.
    let mut operands =
        [QUERY, MASK].map(|operand| unsafe { node.src[operand].as_ref() }.map(|it| part(*it, 1)));
    for (operand, part) in [QUERY, MASK].into_iter().zip(&mut operands) {
        if let Some(part) = part {
            chunk.src[operand] = part;
        }
    }
    run(&raw mut chunk)
}
