//! Matrix products and related ops.

use ggml_sys::Op;
use ggml_sys::Type::{BF16, F8_E4M3, F16, F32, Q8_0};

use super::node::{CheckResult, Node, Operand, product, scratch, thread_scratch};
use super::types::is_readable;
use crate::Tensor;
use crate::index::{Constraint, MAX_DISTINCT};

/// The most results of a product, so that the count of 16 by 16 chunks for threads fits an `int`.
const MAX_PRODUCT: u64 = 1 << 36;
/// The number of streams that DeepSeek's hyper-connections mix.
const STREAMS: u64 = 4;

pub fn mul_mat(node: &mut Node) -> CheckResult {
    let x = node.src(1)?.unit_stride()?;
    let weights = node.src(0)?.such(is_readable)?.unit_stride()?.tiles(x, 2)?;
    let [width, rows, planes, cubes] = x.ne;
    x.of(match weights.r#type {
        F32 | F16 | F8_E4M3 => &[F32, F16, BF16],
        BF16 => &[F32, BF16],
        Q8_0 => &[F32, Q8_0],
        _ => &[F32],
    })?;
    // With this hint ggml's kernel may ignore the weights, and run a Hadamard transform on each row.
    if node.flag(1)? {
        x.of(&[F32, F16])?
            .has(width.is_power_of_two(), "rows of a power of two")?;
        weights.has(weights.ne[1] == width, "a square shape")?;
    }
    dot_products(node, weights, x)?;
    node.yields(F32, [weights.ne[1], rows, planes, cubes])?;
    scratch(converted(weights, x))
}

pub fn mul_mat_id(node: &mut Node) -> CheckResult {
    let weights = node
        .src(0)?
        .such(is_readable)?
        .unit_stride()?
        .dimensions(3)?;
    let x = node.src(1)?.f32()?.unit_stride()?.dimensions(3)?;
    let ids = node.src(2)?.i32()?;
    let (experts, used, tokens) = (weights.ne[2], ids.ne[0], x.ne[2]);
    ids.shaped([used, tokens, 1, 1])?;
    x.has(used.is_multiple_of(x.ne[1]), "a shape that broadcasts")?;
    dot_products(node, weights, x)?;
    node.yields(F32, [weights.ne[1], used, tokens, 1])?;

    // Each expert has a count, a cache line, and room to list every id.
    let lists = product([experts, 72 + 8 * ids.elements()]);
    scratch(lists.saturating_add(converted(weights, x)))?;
    if used > 1 && suits_repacked(node.tensor, node.earlier) {
        node.trusts(ids, Constraint::DistinctExperts(experts))
    } else {
        node.trusts(ids, Constraint::Experts(experts))
    }
}

fn dot_products(node: &Node, weights: Operand, x: Operand) -> CheckResult {
    node.need(weights.ne[0] == x.ne[0], "rows of one length")?;
    node.need(node.dst.elements() <= MAX_PRODUCT, "at most 2^36 results")
}

/// A bound on the bytes of `x` in the type that the dot product of `weights` takes.
fn converted(weights: Operand, x: Operand) -> u64 {
    match (weights.r#type, x.r#type) {
        (F32 | F16 | F8_E4M3, F32) => 0,
        (F32 | F16 | F8_E4M3, _) => 4 * x.elements(),
        _ => 2 * x.elements(),
    }
}

/// Whether the kernels for repacked weights, which assume more than the plain kernels, may run
/// `node`. It must be in `tensors`, which must be a [`Graph`](crate::Graph)'s.
pub fn suits_repacked(node: &Tensor, tensors: &[Tensor]) -> bool {
    let src = |slot: usize| tensors.get(usize::from(node.src[slot]?));
    let (
        Some(Tensor {
            layout: weights, ..
        }),
        Some(Tensor { layout: x, .. }),
    ) = (src(0), src(1))
    else {
        return false;
    };
    let [_, rows, planes, cubes] = x.ne;
    if !weights.r#type.is_quantized() || !weights.is_dense() || x.r#type != F32 || cubes != 1 {
        return false;
    }
    match (node.op, src(2)) {
        // Four rows are read as one array, and their converted form must be aligned to 16 bytes.
        (Op::MulMat, _) => {
            let in_fours = x.has_packed_planes() && (planes == 1 || rows.is_multiple_of(4));
            weights.ne[1] > 1 && weights.ne[2] == 1 && (rows < 4 || in_fours)
        }
        // An expert's list has room for each token only once.
        (Op::MulMatId, Some(ids)) => {
            ids.layout.ne[0] == 1 || (weights.ne[2] <= MAX_DISTINCT && is_ranking(ids, tensors))
        }
        _ => false,
    }
}

/// Whether each row of `ids` is meant to be the head of a sorted row, and so free of repeats.
///
/// A guest can fake this, so the values are checked all the same. The test only lets models whose
/// ids do repeat use the plain kernel.
fn is_ranking(ids: &Tensor, tensors: &[Tensor]) -> bool {
    let sorted = match (ids.op, ids.src[0].or(ids.view_src)) {
        (Op::View, Some(number)) => &tensors[usize::from(number)],
        _ => ids,
    };
    matches!(sorted.op, Op::Argsort | Op::TopK)
        && ids.layout.ne[0] <= sorted.layout.ne[0]
        && ids.layout.nb[..2] == sorted.layout.nb[..2]
}

pub fn out_prod(node: &mut Node) -> CheckResult {
    let b = node.src(1)?.f32()?.small_span()?;
    let a = node.src(0)?.such(|t| is_readable(t) && t != BF16)?;
    a.unit_stride()?.small_span()?.tiles(b, 2)?;
    node.need(a.ne[1] == b.ne[1], "columns of one length")?;
    if a.r#type != F32 {
        node.need(a.ne[2..] == b.ne[2..], "F32 in order to broadcast")?;
        thread_scratch(a.ne[0])?;
    }
    node.dst.small()?;
    node.yields(F32, [a.ne[0], b.ne[0], b.ne[2], b.ne[3]])
}

pub fn solve_triangle(node: &mut Node) -> CheckResult {
    let b = node.src(1)?.f32()?.contiguous()?;
    let [_, n, planes, cubes] = b.ne;
    node.src(0)?
        .f32()?
        .contiguous()?
        .shaped([n, n, planes, cubes])?;
    node.yields(F32, b.ne)
}

pub fn hyper_combine(node: &mut Node) -> CheckResult {
    const MIXES: u64 = (2 + STREAMS) * STREAMS;
    node.param(1, 1..)?;
    let tokens = node.dst.ne[2];
    node.src(0)?.f32()?.shaped([MIXES, tokens, 1, 1])?;
    let scales = node.src(1)?.f32()?;
    scales.has(scales.ne[0] >= 3, "three elements")?;
    node.src(2)?.f32()?.shaped([MIXES, 1, 1, 1])?;
    node.yields(F32, [STREAMS, STREAMS, tokens, 1])
}

pub fn hyper_pre(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.f32()?.dimensions(3)?;
    let [width, streams, tokens, _] = x.ne;
    let gated = node.flag(1)?;
    node.src(1)?
        .f32()?
        .shaped(if gated { x.ne } else { [streams, tokens, 1, 1] })?;
    node.yields(F32, [width, tokens, 1, 1])
}

pub fn hyper_post(node: &mut Node) -> CheckResult {
    let residual = node.src(1)?.f32()?.dimensions(3)?;
    let [width, streams, tokens, _] = residual.ne;
    node.src(0)?.f32()?.shaped([width, tokens, 1, 1])?;
    node.src(2)?.f32()?.shaped([streams, tokens, 1, 1])?;
    if let Some(mix) = node.optional(3)? {
        mix.f32()?.shaped([streams, streams, tokens, 1])?;
    }
    node.yields(F32, residual.ne)
}
