//! What a graph costs, and which paths through the kernels it is likely to take.

use std::hash::{DefaultHasher, Hash, Hasher};

use check::{Tensor, Topology};
use ggml_sys::Op;

/// A rough count of multiplications. A slow graph is no finding: the supervisor has a time limit.
pub fn work(topology: &Topology) -> u64 {
    let tensors = topology.tensors();
    let nodes = tensors.iter().filter(|tensor| tensor.computes());
    nodes
        .map(|node| node_work(node, tensors))
        .fold(0, u64::saturating_add)
}

fn node_work(node: &Tensor, tensors: &[Tensor]) -> u64 {
    // Kernels walk the rows of an operand even if they are empty.
    let shape = |tensor: &Tensor| tensor.layout.ne.map(|n| n.max(1));
    let src =
        |slot: usize| node.src[slot].map_or([1; 4], |number| shape(&tensors[usize::from(number)]));
    let size = |shape: [u64; 4]| shape.iter().product::<u64>();
    let param = |number: usize| u64::from(node.params[number].unsigned_abs()).max(1);
    let (result, a, b) = (size(shape(node)), src(0), src(1));
    let factors = match node.op {
        Op::MulMat | Op::MulMatId | Op::SolveTri | Op::SsmConv => [result, a[0], 1],
        Op::OutProd => [result, a[1], 1],
        Op::FlashAttnExt => [size(a) + result, b[1], 4],
        Op::LightningIndexer => [result, a[0], a[1]],
        Op::TopKMask => [size(b), src(3)[0], 4],
        Op::Conv2d | Op::Conv3d | Op::Conv2dDw | Op::Col2im1d => [result, size(a), 4],
        Op::ConvTranspose1d | Op::ConvTranspose2d => [size(a), size(b), 4],
        Op::Pool1d => [result, param(1), 8],
        Op::Pool2d => [result, param(1) * param(2), 8],
        Op::Dsv4HcComb => [result, param(1), 32],
        Op::Dsv4HcPost => [result, b[1], 8],
        Op::GroupNorm => [param(0), a[3], 32],
        Op::RwkvWkv6 | Op::RwkvWkv7 | Op::GatedLinearAttn | Op::GatedDeltaNet => [result, a[0], 4],
        Op::SsmScan => [size(b), a[0], 8],
        // Some quantisers search for each block's best code.
        Op::Cpy | Op::SetRows if node.layout.r#type.is_quantized() => [size(a), 2048, 1],
        _ => [0; 3],
    };
    let elements = result + (0..node.src.len()).map(|slot| size(src(slot))).sum::<u64>();
    factors
        .into_iter()
        .fold(1, u64::saturating_mul)
        .saturating_add(16 * elements)
}

/// A hash of what kernels branch on: the op, its mode, and the types and contiguity of its tensors.
pub fn signature(node: &Tensor, tensors: &[Tensor]) -> u64 {
    let mut hasher = DefaultHasher::new();
    let mode = match node.op {
        Op::Unary | Op::Glu | Op::Upscale | Op::Tri | Op::Concat | Op::Pool1d | Op::Pool2d => {
            node.params[0]
        }
        Op::Rope | Op::RopeBack => node.params[2],
        _ => 0,
    };
    (node.op, mode).hash(&mut hasher);
    let operands = node
        .src
        .iter()
        .flatten()
        .map(|&number| &tensors[usize::from(number)]);
    for Tensor { layout, .. } in operands.chain([node]) {
        (layout.r#type, layout.is_contiguous()).hash(&mut hasher);
    }
    hasher.finish()
}
