//! The weighted sum of the values, in fixed point.
//!
//! A row's weights add up to 1, so its sum is no greater than its greatest value. Values are nearly
//! always under [`USUAL_PEAK`], and then have a fixed unit. Past that, a row takes its unit from
//! the values that it weighs, and from no others.

use super::blocks::is_hidden;
use super::cache::{BlockCells, Decoded, KvHead};
use super::{Scratch, Task};
use crate::math;
use crate::simd::{LANES, Lanes, Simd, unpad};

const USUAL_PEAK: f32 = 256.0;

/// The fixed-point factor that keeps a sum of values up to `peak` under 2^30. NaN if there is none.
fn units_in_one(peak: f32) -> f32 {
    let power = f32::from_bits(peak.max(USUAL_PEAK / 2.0).to_bits() & f32::INFINITY.to_bits());
    if peak.is_finite() {
        (1 << 29) as f32 / power
    } else {
        f32::NAN
    }
}

/// Stores the task's results.
#[inline(always)]
pub fn sum<S: Simd>(s: S, task: &Task, scratch: &mut Scratch) {
    let (values, queries) = (&task.operands.values, task.queries.len());
    let (start, width) = (task.start_in(values), values.ne[0].div_ceil(LANES));
    let Scratch {
        blocks,
        decoded,
        vectors,
        scores,
        normalizers,
    } = scratch;
    decoded.resize(width, Default::default());
    vectors.clear();
    vectors.resize(task.rows() * width, Lanes::default());

    let (usual, kv_heads) = (units_in_one(0.0), task.kv_heads());
    let mut peak = s.splat_word(0);
    for index in 0..blocks.len() {
        let (block, scores) = (blocks.get(index), &scores[index * task.rows()..]);
        let cells = BlockCells::new(values, &block);
        for kv_head in kv_heads.clone() {
            let (start, heads) = (start + kv_head * values.nb[2], task.heads_of(kv_head));
            if let Some(halves) = cells.halves(start).filter(|_| task.reads_once()) {
                let row = heads.start;
                peak = add(
                    s,
                    &mut vectors[row * width..][..width],
                    &scores[row],
                    normalizers[row] * usual,
                    &halves,
                    peak,
                );
                continue;
            }
            cells.decode(s, start, decoded);
            peak = highest(s, peak, decoded);
            for head in heads {
                for (row, mask) in (head * queries..).zip(block.masks) {
                    if !is_hidden(mask) {
                        add(
                            s,
                            &mut vectors[row * width..][..width],
                            &scores[row],
                            normalizers[row] * usual,
                            &decoded[..],
                            peak,
                        );
                    }
                }
            }
        }
    }

    let is_usual = math::highest(s, peak) < USUAL_PEAK;
    for row in 0..task.rows() {
        let (query, head) = (
            task.queries.start + row % queries,
            task.heads.start + row / queries,
        );
        let units = if is_usual {
            usual
        } else {
            sum_rescaled(s, task, scratch, row)
        };
        let factor = if scratch.normalizers[row].is_nan() {
            f32::NAN
        } else {
            1.0 / units
        };
        let result = &task.operands.result;
        // SAFETY: a result is writable and its rows share no bytes. Only this task has this row, and
        // as the step is sound, none reads it.
        let out = unsafe {
            result
                .bytes
                .get_mut::<f32>(result.offset([head, query, task.sequence]), result.ne[0])
        };
        for (sum, out) in scratch.vectors[row * width..]
            .iter()
            .zip(out.chunks_mut(LANES))
        {
            unpad(
                s.store(s.mul(s.to_floats(s.bits(s.load(&sum.0))), s.splat(factor))),
                out,
            );
        }
    }
}

/// Sums one row again, from only the values that it weighs. Returns the fixed-point factor.
#[inline(always)]
fn sum_rescaled<S: Simd>(s: S, task: &Task, scratch: &mut Scratch, row: usize) -> f32 {
    let Scratch {
        blocks,
        decoded,
        vectors,
        scores,
        normalizers,
    } = scratch;
    let (values, queries, width) = (&task.operands.values, task.queries.len(), decoded.len());
    let kv_head = (task.heads.start + row / queries) / task.operands.group;
    let start = task.start_in(values) + kv_head * values.nb[2];
    let sums = &mut vectors[row * width..][..width];
    sums.fill(Lanes::default());
    let weights = |index: usize| &scores[index * task.rows() + row];
    let seen =
        (0..blocks.len()).filter(|&index| !is_hidden(&blocks.get(index).masks[row % queries]));
    let mut peak = s.splat_word(0);
    for index in seen.clone() {
        BlockCells::new(values, &blocks.get(index)).decode(s, start, decoded);
        clear_unweighted(decoded, weights(index));
        peak = highest(s, peak, decoded);
    }
    let units = units_in_one(math::highest(s, peak));
    for index in seen {
        BlockCells::new(values, &blocks.get(index)).decode(s, start, decoded);
        clear_unweighted(decoded, weights(index));
        add(
            s,
            sums,
            weights(index),
            normalizers[row] * units,
            &decoded[..],
            peak,
        );
    }
    units
}

fn clear_unweighted(values: &mut Decoded, weights: &Lanes) {
    for key in (0..LANES).filter(|&key| weights.0[key] == 0.0) {
        for columns in &mut *values {
            columns[key] = Lanes::default();
        }
    }
}

#[inline(always)]
fn highest<S: Simd>(s: S, mut peak: S::Words, values: &Decoded) -> S::Words {
    for columns in values {
        for lanes in columns {
            peak = math::peak(s, peak, s.load(&lanes.0));
        }
    }
    peak
}

/// Adds a block's values to `sums`, whose bits are integers. Returns `peak`, raised by those values;
/// that costs nothing where the result is unused.
#[inline(always)]
fn add<S: Simd>(
    s: S,
    sums: &mut [Lanes],
    exponentials: &Lanes,
    factor: f32,
    values: &(impl KvHead + ?Sized),
    mut peak: S::Words,
) -> S::Words {
    let weights = s.store(s.mul(s.load(&exponentials.0), s.splat(factor)));
    // A load broadcasts a weight from memory for free. From a register that takes a shuffle.
    let weights = std::hint::black_box(&weights);
    in_runs!(sums.len(), |first, N| {
        let (out, mut run) = (&mut sums[first..][..N], [s.splat_word(0); N]);
        for index in 0..N {
            run[index] = s.bits(s.load(&out[index].0));
        }
        for (key, &weight) in weights.iter().enumerate() {
            let columns = values.load::<S, N>(s, first, key);
            for index in 0..N {
                peak = math::peak(s, peak, columns[index]);
                run[index] =
                    s.wrapping_add(run[index], s.round(s.mul(s.splat(weight), columns[index])));
            }
        }
        for index in 0..N {
            out[index].0 = s.store(s.with_bits(run[index]));
        }
    });
    peak
}
