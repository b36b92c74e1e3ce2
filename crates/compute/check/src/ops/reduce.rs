//! Ops that look along rows: sums, norms and sorts.

use ggml_sys::Type::{BF16, F32, I32};

use super::node::{CheckResult, Node, thread_scratch};
use super::types::FLOATS;
use crate::index::Constraint;

const MAX_GROUPS: u64 = 1 << 16;

pub fn sum(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(FLOATS)?;
    if x.r#type != F32 {
        x.packed()?;
    }
    node.yields(x.r#type, [1; 4])
}

pub fn sum_rows(node: &mut Node) -> CheckResult {
    let [_, rows, planes, cubes] = node.src(0)?.f32()?.unit_stride()?.ne;
    node.yields(F32, [1, rows, planes, cubes])
}

pub fn cumsum(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.f32()?.unit_stride()?;
    node.yields(F32, x.ne)
}

pub fn norm(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.f32()?;
    node.dst.like(x)?;
    epsilon(node)
}

/// `RMS_NORM`. Fused with a `MUL`, its kernel touches only what the two ops' rules allow, because
/// ggml fuses only if the weights have whole, packed rows.
pub fn rms_norm(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(&[F32, BF16])?.unit_stride()?;
    node.dst.like(x)?.packed()?;
    epsilon(node)
}

fn epsilon(node: &Node) -> CheckResult {
    node.need(node.float(0) >= 0.0, "an epsilon of 0 or more")
}

pub fn group_norm(node: &mut Node) -> CheckResult {
    node.param(0, 1..=MAX_GROUPS)?;
    let x = node.src(0)?.f32()?.unit_stride()?;
    node.dst.like(x)?.packed()?;
    Ok(())
}

pub fn argmax(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.f32()?.dimensions(2)?.packed()?;
    node.yields(I32, [x.ne[1], 1, 1, 1])
}

pub fn argsort(node: &mut Node) -> CheckResult {
    node.flag(0)?;
    let x = node.src(0)?.f32()?.even_rows()?;
    node.yields(I32, x.ne)?;
    node.trusts(x, Constraint::Ordered)
}

/// `TOP_K`. Its kernel selects with a heap, which stays in bounds whatever the comparisons say.
pub fn top_k(node: &mut Node) -> CheckResult {
    let [width, rows, planes, cubes] = node.src(0)?.f32()?.even_rows()?.ne;
    let k = node.dst.ne[0];
    node.need(k <= width, "no more results than candidates")?;
    node.yields(I32, [k, rows, planes, cubes])?;
    thread_scratch(width)
}
