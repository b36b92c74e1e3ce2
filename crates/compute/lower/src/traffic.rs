//! A node's cost: bytes from memory, and multiplications.

use check::Tensor;
use ggml_sys::Op;

/// The bytes of weights, KV cache and inputs that `node` reads. Intermediates are small: ignored.
pub fn bytes_read(node: &Tensor, tensors: &[Tensor]) -> u64 {
    let at = |number: u16| &tensors[usize::from(number)];
    let is_stored = |tensor: &Tensor| {
        !tensor
            .view_src
            .map_or(tensor.is_node, |root| at(root).is_node)
    };
    let mut total = 0u64;
    let count = |operand: usize| {
        node.src[operand].map_or(0, |number| at(number).layout.ne.iter().product())
    };
    for (index, operand) in node.src.iter().enumerate() {
        let Some(operand) = operand.map(at).filter(|operand| is_stored(operand)) else {
            continue;
        };
        let [columns, rows, ..] = operand.layout.ne;
        let elements = match (node.op, index) {
            // These are only written.
            (Op::SetRows, 2) | (Op::Cpy, 1) => 0,
            (Op::GetRows, 0) => columns.saturating_mul(count(1)),
            (Op::MulMatId, 0) => (columns * rows).saturating_mul(count(2)),
            _ => u64::MAX,
        };
        let r#type = operand.layout.r#type;
        total = total.saturating_add(
            elements.min(count(index)) / r#type.block_elements() * r#type.block_bytes(),
        );
    }
    total
}

/// The multiplications of `node`, if it is one of the ops that take nearly all of a model's time.
pub fn products(node: &Tensor, tensors: &[Tensor]) -> Option<u64> {
    let shape = |operand: usize| Some(tensors[usize::from(node.src[operand]?)].layout.ne);
    let results: u64 = node.layout.ne.iter().product();
    match node.op {
        Op::MulMat | Op::MulMatId => Some(results.saturating_mul(shape(0)?[0])),
        // With each key, and with each value.
        Op::FlashAttnExt => Some(results.saturating_mul(shape(1)?[1]).saturating_mul(2)),
        _ => None,
    }
}
