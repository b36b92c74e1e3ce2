//! Ops that slide a window: convolutions and pooling.

use ggml_sys::Type::{F16, F32};

use super::node::{CheckResult, MAX_COUNT, Node, Operand, at_most, product, scratch};
use super::types::FLOATS;
use crate::Rule;

/// The largest stride, padding, dilation or pool size, so that positions fit an `int`.
const MAX_STEP: u64 = 1 << 24;
/// The working memory of a direct convolution. One patch must fit in it.
const PATCH_MEMORY: u64 = 16 << 20;

/// How a window moves along one axis.
struct Window {
    stride: u64,
    padding: u64,
    dilation: u64,
}

impl Window {
    /// The number of positions of a window of `size` on `length` elements. As in ggml, a window
    /// that overhangs by less than a stride has one position.
    fn positions(&self, length: u64, size: u64) -> u64 {
        let (room, reach) = (length + 2 * self.padding, self.dilation * (size - 1) + 1);
        match room.checked_sub(reach) {
            Some(slack) => slack / self.stride + 1,
            None => u64::from(reach - room < self.stride),
        }
    }
}

/// The result's length along `axis` of a convolution, whose parameters are the strides, paddings
/// and dilations of `axes` axes.
fn convolved(
    node: &Node,
    kernel: Operand,
    x: Operand,
    axis: usize,
    axes: usize,
) -> Result<u64, Rule> {
    let window = Window {
        stride: node.param(axis, 1..=MAX_STEP)?,
        padding: node.param(axes + axis, ..=MAX_STEP)?,
        dilation: node.param(2 * axes + axis, 1..=MAX_STEP)?,
    };
    Ok(window.positions(x.ne[axis], kernel.ne[axis]))
}

/// The result's first `AXES` dimensions.
fn convolved_all<const AXES: usize>(
    node: &Node,
    kernel: Operand,
    x: Operand,
) -> Result<[u64; AXES], Rule> {
    let mut lengths = [0; AXES];
    for (axis, length) in lengths.iter_mut().enumerate() {
        *length = convolved(node, kernel, x, axis, AXES)?;
    }
    Ok(lengths)
}

/// `IM2COL` reads only the shape of the convolution kernel, which may thus have any type.
pub fn im2col(node: &mut Node) -> CheckResult {
    let r#type = node.dst.of(&[F32, F16])?.r#type;
    let kernel = node.src(0)?;
    let x = node.src(1)?.of(&[F32, r#type])?;
    x.unit_stride()?.small_span()?;
    let [k0, k1, k2, _] = kernel.ne;
    let ne = if node.flag(6)? {
        x.packed_planes()?
            .has(x.ne[2] == k2, "the kernel's channels")?;
        let [width, height] = convolved_all(node, kernel, x)?;
        [k0 * k1 * k2, width, height, x.ne[3]]
    } else {
        x.dimensions(3)?
            .has(x.ne[1] == k1, "the kernel's channels")?;
        [k0 * k1, convolved(node, kernel, x, 0, 2)?, x.ne[2], 1]
    };
    node.yields(r#type, ne)
}

pub fn im2col_3d(node: &mut Node) -> CheckResult {
    let r#type = node.dst.of(&[F32, F16])?.r#type;
    let (kernel, x) = (node.src(0)?, node.src(1)?.f32()?.unit_stride()?);
    let channels = node.param(9, 1..)?;
    x.has(x.ne[3].is_multiple_of(channels), "whole sets of channels")?;
    let [width, height, depth] = convolved_all(node, kernel, x)?;
    let patch = product([kernel.ne[0], kernel.ne[1], kernel.ne[2], channels]);
    node.yields(r#type, [patch, width, height, depth * (x.ne[3] / channels)])
}

pub fn col2im_1d(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(FLOATS)?.contiguous()?.dimensions(2)?;
    let stride = node.param(0, 1..=MAX_STEP)?;
    let (channels, padding) = (node.param(1, 1..)?, node.param(2, ..=MAX_STEP)?);
    x.has(x.ne[0].is_multiple_of(channels), "whole sets of channels")?;
    let length = spread(x.ne[1], stride, x.ne[0] / channels).saturating_sub(2 * padding);
    node.yields(x.r#type, [length, channels, 1, 1])
}

pub fn conv_2d(node: &mut Node) -> CheckResult {
    let (kernel, x) = (
        node.src(0)?.of(&[F32, F16])?.contiguous()?,
        node.src(1)?.f32()?,
    );
    let [_, _, inputs, outputs] = kernel.ne;
    x.has(x.ne[2] == inputs, "the kernel's channels")?;
    let [width, height] = convolved_all(node, kernel, x)?;
    node.yields(F32, [width, height, outputs, x.ne[3]])?;
    patch_fits(kernel, outputs)
}

pub fn conv_3d(node: &mut Node) -> CheckResult {
    let (kernel, x) = (
        node.src(0)?.of(&[F32, F16])?.contiguous()?,
        node.src(1)?.f32()?,
    );
    let (inputs, batch) = (node.param(9, 1..)?, node.param(10, 1..)?);
    let outputs = node.param(11, 1..)?;
    kernel.has(
        kernel.ne[3] == inputs * outputs,
        "the channels that parameters give",
    )?;
    x.has(
        x.ne[3] == inputs * batch,
        "the channels that parameters give",
    )?;
    let [width, height, depth] = convolved_all(node, kernel, x)?;
    node.yields(F32, [width, height, depth, outputs * batch])?;
    patch_fits(kernel, outputs)
}

fn patch_fits(kernel: Operand, outputs: u64) -> CheckResult {
    at_most(4 * (kernel.elements() / outputs + outputs), PATCH_MEMORY)
}

/// `CONV_2D_DW`. Its two kernels take every tensor as an array, in ggml's order or channels first.
pub fn depthwise_2d(node: &mut Node) -> CheckResult {
    let (kernel, x) = (node.src(0)?.of(&[F32, F16])?, node.src(1)?.f32()?);
    let [_, _, channels, batch] = x.ne;
    kernel.shaped([kernel.ne[0], kernel.ne[1], 1, channels])?;
    if x.is_contiguous() {
        kernel.contiguous()?;
    } else {
        let ([x0, x1, x2, _], [k0, k1, k2, _]) = (x.nb, kernel.nb);
        x.has(
            x.is_disjoint() && x2 == 4 && x2 < x0 && x0 < x1,
            "its channels first",
        )?;
        kernel.has(
            kernel.is_disjoint() && k2 <= k0 && k0 <= k1,
            "its channels first",
        )?;
    }
    let [width, height] = convolved_all(node, kernel, x)?;
    node.dst.f32()?.shaped([width, height, channels, batch])?;
    Ok(())
}

/// The length that `count` windows of `size` cover.
fn spread(count: u64, stride: u64, size: u64) -> u64 {
    (count - 1) * stride + size
}

pub fn transposed_1d(node: &mut Node) -> CheckResult {
    let (kernel, x) = transposed(node)?;
    let [size, outputs, inputs, _] = kernel.dimensions(3)?.ne;
    x.shaped([x.ne[0], inputs, 1, 1])?;
    let length = spread(x.ne[0], node.param(0, 1..=MAX_STEP)?, size);
    node.yields(F32, [length, outputs, 1, 1])
}

pub fn transposed_2d(node: &mut Node) -> CheckResult {
    let (kernel, x) = transposed(node)?;
    let [_, _, outputs, inputs] = kernel.packed_planes()?.ne;
    x.has(x.ne[2] == inputs, "the kernel's channels")?;
    let stride = node.param(0, 1..=MAX_STEP)?;
    let [width, height] = [0, 1].map(|axis| spread(x.ne[axis], stride, kernel.ne[axis]));
    node.yields(F32, [width, height, outputs, x.ne[3]])
}

/// The operands of a transposed convolution, which copies both to working memory.
fn transposed<'a>(node: &mut Node<'a>) -> Result<(Operand<'a>, Operand<'a>), Rule> {
    let kernel = node.src(0)?.of(&[F32, F16])?.unit_stride()?;
    let x = node.src(1)?.f32()?.unit_stride()?;
    node.dst.small()?;
    scratch(4 * (kernel.elements() + x.elements()))?;
    Ok((kernel, x))
}

pub fn pool_1d(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(&[F32, F16])?.even_rows()?;
    let [_, rows, planes, cubes] = x.ne;
    node.yields(F32, [pooled(node, x, 0, 1)?, rows, planes, cubes])
}

pub fn pool_2d(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(&[F32, F16])?.packed()?;
    let [width, height, planes, cubes] = x.ne;
    // The kernel steps by `nb[2]` until it leaves the span, and writes a plane at each step.
    let plane = (height - 1) * x.nb[1] + width * x.r#type.block_bytes();
    x.has(
        x.nb[2] >= plane && x.is_even_from(2),
        "evenly spaced planes",
    )?;
    let area = node.param(1, ..)? * node.param(2, ..)?;
    node.need(area <= MAX_COUNT, "a window of at most 2^30 elements")?;
    node.yields(
        F32,
        [
            pooled(node, x, 0, 2)?,
            pooled(node, x, 1, 2)?,
            planes,
            cubes,
        ],
    )
}

/// The result's length along `axis` of a pool, whose parameters are its kind, and then the sizes,
/// strides and paddings of `axes` axes.
fn pooled(node: &Node, x: Operand, axis: usize, axes: usize) -> Result<u64, Rule> {
    node.flag(0)?;
    let size = node.param(1 + axis, 1..=MAX_STEP)?;
    let window = Window {
        stride: node.param(1 + axes + axis, 1..=MAX_STEP)?,
        padding: node.param(1 + 2 * axes + axis, ..=MAX_STEP)?,
        dilation: 1,
    };
    Ok(window.positions(x.ne[axis], size))
}
