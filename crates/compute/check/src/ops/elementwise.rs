//! Ops that make each element from the elements in the same position, or from nothing.

use ggml_sys::Type::{BF16, F16, F32};

use super::node::{CheckResult, Node};
use super::types::FLOATS;
use crate::index::Constraint;

/// The sizes of ggml's enums, and the one member that needs a rule of its own.
const UNARY_KINDS: u64 = 22;
const UNARY_XIELU: u64 = 17;
const GLU_KINDS: u64 = 7;
const TRIANGLE_KINDS: u64 = 4;

pub fn binary(node: &mut Node) -> CheckResult {
    let a = node.src(0)?.of(FLOATS)?.unit_stride()?;
    let b = node.src(1)?.tiles(a, 0)?;
    let dst = node.dst.shaped(a.ne)?.unit_stride()?;
    match (a.r#type, b.r#type, dst.r#type) {
        (F32, weight, F32) => node.need_to_run(weight == F32, "F32 with F32"),
        (F16, F16, F16) | (F16, F32, F16 | F32) | (BF16, BF16, BF16) | (BF16, F32, BF16 | F32) => {}
        _ => return node.need(false, "types that combine"),
    }
    Ok(())
}

pub fn add_id(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.f32()?.unit_stride()?;
    let [width, used, tokens, _] = x.ne;
    let biases = node.src(1)?.f32()?.unit_stride()?;
    biases.has(biases.ne[0] == width, "rows as long as the result's")?;
    let ids = node.src(2)?.i32()?.shaped([used, tokens, 1, 1])?;
    node.dst.like(x)?.unit_stride()?;
    node.trusts(ids, Constraint::Experts(biases.ne[1]))
}

pub fn map(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(FLOATS)?.unit_stride()?;
    node.dst.like(x)?.unit_stride()?;
    Ok(())
}

pub fn unary(node: &mut Node) -> CheckResult {
    if node.param(0, ..UNARY_KINDS)? == UNARY_XIELU {
        node.src(0)?.even_rows()?;
        node.dst.even_rows()?;
    }
    map(node)
}

pub fn scale(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(FLOATS)?.packed()?;
    node.dst.like(x)?.packed()?;
    Ok(())
}

pub fn leaky_relu(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(FLOATS)?.even_rows()?;
    node.dst.like(x)?.even_rows()?;
    Ok(())
}

pub fn glu(node: &mut Node) -> CheckResult {
    node.param(0, ..GLU_KINDS)?;
    let x = node.src(0)?.of(FLOATS)?.even_rows()?;
    let mut ne = x.ne;
    if let Some(gate) = node.optional(1)? {
        gate.like(x)?.even_rows()?;
    } else {
        ne[0] /= 2;
    }
    node.yields(x.r#type, ne)
}

pub fn fill(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(&[F32, F16])?;
    node.dst.like(x)?.packed()?;
    Ok(())
}

pub fn arange(node: &mut Node) -> CheckResult {
    let dst = node.dst.f32()?.dimensions(1)?.dense()?;
    let [start, stop, step] = [0, 1, 2].map(|number| node.float(number));
    let steps = f64::from(((stop - start) / step).ceil());
    dst.has(steps == dst.ne[0] as f64, "an element for each step")?;
    Ok(())
}

pub fn triangle(node: &mut Node) -> CheckResult {
    node.param(0, ..TRIANGLE_KINDS)?;
    let x = node.src(0)?.of(FLOATS)?.contiguous()?;
    node.yields(x.r#type, x.ne)
}

pub fn timestep_embedding(node: &mut Node) -> CheckResult {
    let steps = node.src(0)?.f32()?.unit_stride()?;
    node.yields(F32, [node.param(0, 1..)?, steps.ne[0], 1, 1])
}
