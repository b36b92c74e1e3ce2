//! Ops that move elements: whole tensors, windows and rows.

use ggml_sys::Op;
use ggml_sys::Type::{F32, I32, I64};

use super::node::{CheckResult, Node, Operand, thread_scratch};
use super::types::{
    FLOATS, is_float, is_readable, is_readable_block, is_writable, is_writable_block,
};
use crate::Layout;
use crate::index::Constraint;

pub fn view(node: &mut Node) -> CheckResult {
    node.ignore(0);
    Ok(())
}

pub fn duplicate(node: &mut Node) -> CheckResult {
    let from = node.src(0)?.small()?;
    let to = node.dst.of(&[from.r#type])?;
    to.has(
        to.elements() == from.elements(),
        "as many elements as its source",
    )?;
    // The path that gathers rows into a contiguous result takes elements for blocks.
    let gathers = to.is_contiguous() && !from.is_contiguous() && to.ne != from.ne;
    node.need(
        !(gathers && from.r#type.is_quantized()),
        "scattered blocks to keep their shape",
    )
}

pub fn convert(node: &mut Node) -> CheckResult {
    let (from, to) = (node.src(0)?.small()?, node.dst);
    // Some kernels take the result's layout from the second operand.
    let target = node.src(1)?;
    target.has(*target == *to, "the layout of the result")?;
    to.has(
        to.elements() == from.elements(),
        "as many elements as its source",
    )?;
    match (from.r#type, to.r#type) {
        (a, b) if a == b => duplicate(node),
        (a, b) if is_float(a) && is_float(b) => Ok(()),
        (F32, I32) | (I32, F32) => Ok(()),
        (a, b) if FLOATS.contains(&a) && is_writable_block(b) => quantize(from, to),
        (a, F32) if is_readable_block(a) => {
            let whole = to.ne[0].is_multiple_of(a.block_elements()) || to.is_contiguous();
            to.unit_stride()?.has(whole, "room for whole blocks")?;
            Ok(())
        }
        _ => node.need(false, "types that convert"),
    }
}

fn quantize(from: Operand, to: Operand) -> CheckResult {
    let whole = from.ne[0].is_multiple_of(to.r#type.block_elements());
    from.unit_stride()?.has(whole, "rows of whole blocks")?;
    // Working memory is sized by a row of the result, and filled with a row of the source.
    to.contiguous()?
        .has(to.ne[0] >= from.ne[0], "rows no shorter than its source's")?;
    thread_scratch(to.ne[0])
}

/// `SET` and `ACC`: a copy of one tensor, with another laid over a window that parameters give.
pub fn patch(node: &mut Node) -> CheckResult {
    let types: &[_] = if node.tensor.op == Op::Set {
        &[F32, I32]
    } else {
        &[F32]
    };
    let base = node.src(0)?.of(types)?.contiguous()?;
    let patch = node.src_or_empty(1)?.of(&[base.r#type])?.unit_stride()?;
    node.dst.like(base)?.contiguous()?;
    node.flag(4)?;

    let strides = [
        4,
        node.param(0, ..)?,
        node.param(1, ..)?,
        node.param(2, ..)?,
    ];
    let offset = node.param(3, ..)?;
    // The kernels visit the rows of a patch even if they are empty.
    let window = Layout::check(F32 as u32, patch.ne.map(|n| n.max(1)), strides)?;
    let inside = offset.is_multiple_of(4) && offset + window.span() <= base.span();
    node.need(inside, "a window inside its result")
}

pub fn get_rows(node: &mut Node) -> CheckResult {
    let table = node
        .src(0)?
        .such(|t| is_readable(t) || t == I32)?
        .packed()?;
    let [width, rows, planes, cubes] = table.ne;
    let ids = node.src(1)?.i32()?;
    let count = ids.ne[0];
    ids.shaped([count, planes, cubes, 1])?.small()?;
    let r#type = if table.r#type == I32 { I32 } else { F32 };
    node.yields(r#type, [width, count, planes, cubes])?;
    node.trusts(ids, Constraint::Rows(rows))
}

pub fn set_rows(node: &mut Node) -> CheckResult {
    let table = node.dst.such(|t| is_writable(t) || t == I32)?.packed()?;
    let [width, rows, planes, cubes] = table.ne;
    let from = node.src_or_empty(0)?.of(FLOATS)?.packed()?;
    let ids = node.src_or_empty(1)?.of(&[I32, I64])?.dimensions(3)?;
    from.shaped([width, ids.ne[0], planes, cubes])?;
    let tiles = planes.is_multiple_of(ids.ne[1]) && cubes.is_multiple_of(ids.ne[2]);
    ids.has(tiles, "a shape that broadcasts")?;
    // Operand 2 is the table again, and only orders the graph.
    node.ignore(2);
    if from.r#type != F32 && from.r#type != table.r#type {
        thread_scratch(width)?;
    }
    node.trusts(ids, Constraint::Rows(rows))
}
