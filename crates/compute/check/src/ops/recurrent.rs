//! Ops that carry a state from token to token. Each appends its new states to its result.

use ggml_sys::Type::F32;

use super::node::{CheckResult, Node, Operand, product, thread_scratch};
use crate::Rule;
use crate::index::Constraint;

/// The most floats of a head that `RWKV_WKV7` takes in a step. It has no loop for a remainder.
const WKV7_STEP: u64 = 64;
/// The step for Mamba-1's states. It matters only with SVE, whose vectors have up to 512 bits.
const SCAN_STEP: u64 = if cfg!(target_arch = "aarch64") { 16 } else { 1 };

pub fn ssm_conv(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.f32()?.unit_stride()?.dimensions(3)?.small()?;
    let [length, channels, sequences, _] = x.ne;
    x.has(x.nb[1] == 4 * length, "contiguous planes")?;
    let kernel = node.src(1)?.f32()?.unit_stride()?.contiguous()?;
    let taps = kernel.ne[0];
    kernel.shaped([taps, channels, 1, 1])?;
    node.yields(
        F32,
        [channels, (length + 1).saturating_sub(taps), sequences, 1],
    )
}

pub fn ssm_scan(node: &mut Node) -> CheckResult {
    let mut planes = |slot| node.src(slot)?.f32()?.unit_stride()?.packed_planes();
    // The strides of the old states also locate the new states.
    let (states, x) = (planes(0)?.dense()?, planes(1)?);
    let (a, b, c) = (planes(3)?, planes(4)?, planes(5)?);
    let [width, heads, tokens, sequences] = x.ne;
    let ([size, _, _, slots], groups) = (states.ne, b.ne[1]);
    states.shaped([size, width, heads, slots])?;
    c.like(b.shaped([size, groups, tokens, sequences])?)?;
    node.need_to_run(heads.is_multiple_of(groups), "whole groups of heads");
    node.src(2)?
        .f32()?
        .unit_stride()?
        .shaped([heads, tokens, sequences, 1])?;

    let snapshots = node.param(0, 1..)?;
    if a.ne != [1, heads, 1, 1] {
        a.shaped([size, heads, 1, 1])?;
        node.need(
            snapshots == 1,
            "one decay a head in order to keep snapshots",
        )?;
        node.need_to_run(size.is_multiple_of(SCAN_STEP), "states of whole vectors");
    }
    let new_states = product([snapshots, size, width, heads, sequences]);
    node.yields(F32, [new_states.saturating_add(x.elements()), 1, 1, 1])?;

    let ids = node
        .src(6)?
        .i32()?
        .unit_stride()?
        .shaped([sequences, 1, 1, 1])?;
    node.trusts(ids, Constraint::Rows(slots))
}

pub fn wkv6(node: &mut Node) -> CheckResult {
    let [size, heads, ..] = linear_attention(node, &[1, 2, 4], 5)?.ne;
    let bonus = node.src(3)?.contiguous()?;
    let fits = bonus.r#type == F32 && bonus.elements() == size * heads;
    node.need_to_run(fits, "an F32 bonus for each channel");
    Ok(())
}

pub fn wkv7(node: &mut Node) -> CheckResult {
    let size = linear_attention(node, &[1, 2, 3, 4, 5], 6)?.ne[0];
    node.need(size.is_multiple_of(WKV7_STEP), "heads of a multiple of 64")
}

pub fn gated_linear(node: &mut Node) -> CheckResult {
    linear_attention(node, &[1, 2, 3], 4).map(drop)
}

/// Checks the first operand, `others` of its shape, the state and the result. Returns the first.
fn linear_attention<'a>(
    node: &mut Node<'a>,
    others: &[usize],
    state: usize,
) -> Result<Operand<'a>, Rule> {
    let first = node.src(0)?.f32()?.contiguous()?.dimensions(3)?;
    for &slot in others {
        node.src(slot)?.like(first)?.contiguous()?;
    }
    let [size, heads, tokens, _] = first.ne;
    let state = node.src(state)?.f32()?.contiguous()?;
    let sequences = state.ne[1];
    let squares = product([size, size, heads, sequences]);
    state.has(state.elements() == squares, "a square for each head")?;
    node.need(tokens.is_multiple_of(sequences), "sequences of one length")?;
    node.yields(F32, [size * heads, tokens + size * sequences, 1, 1])?;
    Ok(first)
}

pub fn gated_delta_net(node: &mut Node) -> CheckResult {
    let v = node.src(2)?.f32()?.packed()?;
    let [size, heads, tokens, sequences] = v.ne;
    for query_or_key in [0, 1] {
        let x = node.src(query_or_key)?.f32()?.packed()?.tiles(v, 3)?;
        x.shaped([size, x.ne[1], tokens, x.ne[3]])?;
    }
    let one_a_head = [1, heads, tokens, sequences];
    let gate = node.src(3)?.f32()?.contiguous()?;
    gate.shaped(if gate.ne[0] == 1 { one_a_head } else { v.ne })?;
    node.src(4)?.f32()?.contiguous()?.shaped(one_a_head)?;
    node.src(5)?
        .f32()?
        .contiguous()?
        .shaped([size, size, heads, sequences])?;

    let state_rows = product([node.param(0, 1..)?, size, sequences]);
    node.yields(
        F32,
        [
            size * heads,
            state_rows.saturating_add(tokens * sequences),
            1,
            1,
        ],
    )?;
    thread_scratch(size + size * size)
}
