//! Ops that give elements new positions: repeating, joining, padding and scaling.

use ggml_sys::MAX_DIMS;
use ggml_sys::Type::{BF16, F16, F32, I16, I32};

use super::node::{CheckResult, Node};
use super::types::FLOATS;

/// The longest dimension of an `UPSCALE`, which finds its source by dividing floats. Up to this
/// length, rounding cannot go past the last element.
const MAX_SCALED: u64 = 1 << 21;
const SCALE_MODES: u64 = 3;
/// The flags that align corners and antialias.
const SCALE_FLAGS: u64 = 0x300;

pub fn repeat(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(&[F32, F16, BF16, I32, I16])?;
    x.unit_stride()?.tiles(node.dst, 0)?;
    node.yields(x.r#type, node.dst.ne)
}

pub fn concat(node: &mut Node) -> CheckResult {
    let along = node.param(0, ..MAX_DIMS as u64)?;
    let first = node.src_or_empty(0)?;
    let second = node.src_or_empty(1)?.of(&[first.r#type])?;
    let mut ne = first.ne;
    for ((dimension, n), other) in (0..).zip(&mut ne).zip(second.ne) {
        if dimension == along {
            *n += other;
        } else {
            node.need(*n == other, "shapes that differ in one dimension")?;
        }
    }
    node.yields(first.r#type, ne)
}

pub fn diagonal(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(FLOATS)?.unit_stride()?;
    let [n, _, planes, cubes] = x.ne;
    x.shaped([n, 1, planes, cubes])?;
    node.yields(x.r#type, [n, n, planes, cubes])
}

/// `PAD`. A negative padding crops.
pub fn pad(node: &mut Node) -> CheckResult {
    let mut ne = node.src(0)?.f32()?.ne;
    let circular = node.flag(8)?;
    for (dimension, n) in ne.iter_mut().enumerate() {
        let (before, after) = (node.signed(2 * dimension), node.signed(2 * dimension + 1));
        node.need(
            !circular || before <= n.cast_signed(),
            "to wrap at most once",
        )?;
        *n = n.saturating_add_signed(before + after);
    }
    node.yields(F32, ne)
}

pub fn pad_reflect(node: &mut Node) -> CheckResult {
    let [length, rows, planes, cubes] = node.src(0)?.f32()?.packed()?.ne;
    let padded = node.param(0, ..length)? + length + node.param(1, ..length)?;
    node.yields(F32, [padded, rows, planes, cubes])
}

pub fn roll(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.f32()?.packed()?;
    let short = (0..MAX_DIMS).all(|d| node.signed(d).unsigned_abs() < x.ne[d]);
    node.need(short, "to wrap at most once")?;
    node.yields(F32, x.ne)
}

pub fn upscale(node: &mut Node) -> CheckResult {
    let mode = node.param(0, ..)? & !SCALE_FLAGS;
    node.need(mode < SCALE_MODES, "a known mode")?;
    for image in [node.src(0)?.f32()?, node.dst] {
        image.has(
            image.ne.iter().all(|&n| n <= MAX_SCALED),
            "dimensions of at most 2^21",
        )?;
    }
    node.yields(F32, node.dst.ne)
}
