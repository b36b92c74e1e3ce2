//! Attention, with its positions and masks.

use ggml_sys::Type::{F16, F32};

use super::node::{CheckResult, Node, Operand, thread_scratch};
use super::types::{FLOATS, is_readable};
use crate::index::Constraint;

const ROPE_NORMAL: i32 = 0;
const ROPE_NEOX: i32 = 2;
const ROPE_MULTI: i32 = 8;
const ROPE_VISION: i32 = 24;
const ROPE_INTERLEAVED: i32 = 40;

/// The accumulator precisions that the CPU offers: its default, F32 and BF16.
const FLASH_PRECISIONS: &[i32] = &[0, 10, 15];
/// Flash attention works on tiles of this many queries and as many keys.
const FLASH_TILE: u64 = 64;

pub fn soft_max(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.f32()?.packed()?;
    let [keys, queries, heads, _] = x.ne;
    node.dst.like(x)?.packed()?;
    if let Some(mask) = node.optional(1)? {
        covers(mask.of(&[F32, F16])?.tiles(x, 2)?, keys, queries)?;
    }
    sinks(node, 2, heads)?;
    thread_scratch(keys)
}

fn covers(mask: Operand, keys: u64, queries: u64) -> CheckResult {
    let covers = mask.ne[0] >= keys && mask.ne[1] >= queries;
    mask.packed()?
        .has(covers, "an element for each key and query")?;
    Ok(())
}

fn sinks(node: &mut Node, slot: usize, heads: u64) -> CheckResult {
    if let Some(sinks) = node.optional(slot)? {
        sinks
            .f32()?
            .packed()?
            .has(sinks.ne[0] == heads, "an element for each head")?;
    }
    Ok(())
}

pub fn rope(node: &mut Node) -> CheckResult {
    let x = node.src(0)?.of(FLOATS)?.unit_stride()?;
    let [width, _, tokens, _] = x.ne;
    node.dst.like(x)?.unit_stride()?;

    let rotated = node.param(1, ..=width)?;
    let skipped = node.param(15, ..=width - rotated)?;
    let paired = [width, rotated, skipped]
        .iter()
        .all(|n| n.is_multiple_of(2));
    node.need(paired, "whole pairs")?;
    // With no pair, the kernel never returns.
    node.need_to_run(rotated > 0, "a pair to rotate");

    let modes = [
        ROPE_NORMAL,
        ROPE_NEOX,
        ROPE_MULTI,
        ROPE_VISION,
        ROPE_INTERLEAVED,
    ];
    let mode = node.choice(2, &modes)?;
    let axes = if mode & ROPE_MULTI == 0 { 1 } else { 4 };
    node.src(1)?
        .i32()?
        .packed()?
        .shaped([axes * tokens, 1, 1, 1])?;
    if axes > 1 {
        let section = |axis: usize| node.param(11 + axis, ..=width);
        let spatial = section(0)? + section(1)? + section(2)?;
        node.need(
            spatial > 0 && spatial + section(3)? <= width,
            "sections that fit a row",
        )?;
    }
    let mut pairs = rotated / 2;
    if mode == ROPE_VISION {
        node.need(rotated == width / 2 && skipped == 0, "to rotate two halves")?;
        pairs = rotated;
    }

    if let Some(factors) = node.optional(2)? {
        factors
            .f32()?
            .packed()?
            .has(factors.ne[0] >= pairs, "an element for each pair")?;
        // The kernel loads a factor for each pair in the row, while models that rotate only part
        // of a row store no more factors than they use.
        node.overreads(factors, 4 * (width / 2));
    }
    thread_scratch(width)
}

pub fn flash(node: &mut Node) -> CheckResult {
    node.choice(3, FLASH_PRECISIONS)?;
    let q = node.src(0)?.f32()?.unit_stride()?;
    let k = node.src(1)?.such(is_readable)?.unit_stride()?.tiles(q, 2)?;
    let v = node.src(2)?.such(is_readable)?.unit_stride()?.tiles(q, 2)?;
    let [key_width, queries, heads, sequences] = q.ne;
    let [value_width, cached, ..] = v.ne;
    k.has(
        k.ne[..2] == [key_width, cached],
        "a key for each value, as long as a query",
    )?;

    let mut keys = cached;
    if let Some(rows) = node.optional(5)? {
        keys = rows.ne[0];
        rows.i32()?.packed()?.shaped([keys, sequences, 1, 1])?;
        node.trusts(rows, Constraint::RowsOrNone(cached))?;
    }
    if let Some(mask) = node.optional(3)? {
        covers(mask.of(&[F16])?.tiles(q, 2)?, keys, queries)?;
    }
    sinks(node, 4, heads)?;
    node.yields(F32, [value_width, heads, queries, sequences])?;

    let tiles = 2 * FLASH_TILE * (key_width + value_width + FLASH_TILE);
    let partial_sums = heads * (2 + value_width) + key_width + 2 * value_width;
    thread_scratch(tiles.max(partial_sums))
}

pub fn lightning_indexer(node: &mut Node) -> CheckResult {
    let q = node.src(0)?.f32()?.unit_stride()?;
    let [width, heads, queries, sequences] = q.ne;
    let k = node.src(1)?.such(is_readable)?.unit_stride()?;
    let keys = k.ne[2];
    k.shaped([width, 1, keys, sequences])?;
    node.src(2)?
        .f32()?
        .unit_stride()?
        .shaped([heads, queries, 1, sequences])?;
    covers(
        node.src(3)?.of(&[F16])?.unit_stride()?.tiles(q, 3)?,
        keys,
        queries,
    )?;
    node.yields(F32, [keys, queries, 1, sequences])?;
    thread_scratch(width)
}

/// `TOP_K_MASK`. Its kernel skips indices that are out of range, so none needs a check.
pub fn top_k_mask(node: &mut Node) -> CheckResult {
    let dst = node.dst;
    let one_for_each_row = |list: Operand| {
        list.has(
            list.ne[1..] == dst.ne[1..],
            "a row for each of the result's",
        )
        .map(drop)
    };
    let mask = node.src(0)?.of(&[F32, F16])?.packed()?.tiles(dst, 1)?;
    one_for_each_row(node.src_or_empty(1)?.i32()?)?;
    let scores = node.optional_or_empty(2)?;
    if let Some(scores) = scores {
        one_for_each_row(scores.f32()?)?;
    }
    if let Some(blocks) = node.optional_or_empty(3)? {
        let scored = scores.is_none_or(|scores| scores.ne[0] == blocks.ne[1]);
        blocks
            .i32()?
            .dimensions(2)?
            .has(scored, "a row for each score")?;
    }
    if let Some(extra) = node.optional_or_empty(4)? {
        one_for_each_row(extra.i32()?)?;
    }
    node.yields(mask.r#type, [mask.ne[0], dst.ne[1], dst.ne[2], dst.ne[3]])
}
