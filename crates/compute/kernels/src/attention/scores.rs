//! The scores of a task's rows, and their softmax in fixed point.

use super::blocks::is_hidden;
use super::cache::{BlockCells, KvHead};
use super::{MAX_ROWS, Scratch, Task};
use crate::math;
use crate::simd::{LANES, Lanes, Simd, padded};

/// The exponential of a row's greatest score, in fixed point.
const ONE: f32 = (1 << 30) as f32;

/// Fills `scratch.scores`, except for masked blocks. Returns each row's maximum in each lane.
#[inline(always)]
pub fn compute<S: Simd>(s: S, task: &Task, scratch: &mut Scratch) -> [Lanes; MAX_ROWS] {
    let Scratch {
        blocks,
        decoded,
        vectors,
        scores,
        ..
    } = scratch;
    let (operands, step) = (task.operands, task.operands.step);
    let (keys, width) = (&operands.keys, operands.keys.ne[0].div_ceil(LANES));
    let mut slopes = [1.0; MAX_ROWS];
    vectors.clear();
    for (slope_of_head, head) in slopes.iter_mut().zip(task.heads.clone()) {
        *slope_of_head = slope(step.max_bias, head, operands.queries.ne[2]);
        for query in task.queries.clone() {
            let query = operands
                .queries
                .elements::<f32>([query, head, task.sequence]);
            vectors.extend(query.chunks(LANES).map(|values| Lanes(padded(values, 0.0))));
        }
    }
    decoded.resize(width, Default::default());
    let scale = s.splat(if step.cap == 0.0 {
        step.scale
    } else {
        step.scale / step.cap
    });
    let mut peaks = [Lanes([f32::NEG_INFINITY; LANES]); MAX_ROWS];
    let (start, kv_heads) = (task.start_in(keys), task.kv_heads());
    for index in 0..blocks.len() {
        let (block, scores) = (blocks.get(index), &mut scores[index * task.rows()..]);
        let cells = BlockCells::new(keys, &block);
        for kv_head in kv_heads.clone() {
            let start = start + kv_head * keys.nb[2];
            let halves = cells.halves(start).filter(|_| task.reads_once());
            if halves.is_none() {
                cells.decode(s, start, decoded);
            }
            for head in task.heads_of(kv_head) {
                for (row, mask) in (head * block.masks.len()..).zip(block.masks) {
                    if is_hidden(mask) {
                        continue;
                    }
                    let query = &vectors[row * width..][..width];
                    let dots = match &halves {
                        Some(halves) => dots(s, query, halves),
                        None => dots(s, query, &decoded[..]),
                    };
                    let mut score = s.mul(dots, scale);
                    if step.cap != 0.0 {
                        score = s.mul(math::tanh(s, score), s.splat(step.cap));
                    }
                    let mask = s.load_halves(mask);
                    // A NaN becomes infinity here, which no later maximum drops.
                    let score = s.min(
                        s.mul_add(mask, s.splat(slopes[head]), score),
                        s.splat(f32::INFINITY),
                    );
                    let score = s.masked(score, mask);
                    scores[row].0 = s.store(score);
                    peaks[row].0 = s.store(s.max(score, s.load(&peaks[row].0)));
                }
            }
        }
    }
    peaks
}

#[inline(always)]
fn dots<S: Simd>(s: S, query: &[Lanes], keys: &(impl KvHead + ?Sized)) -> S::Floats {
    let mut products = [s.splat(0.0); LANES];
    in_runs!(query.len(), |first, N| {
        let mut run = [s.splat(0.0); N];
        for (vector, lanes) in run.iter_mut().zip(&query[first..][..N]) {
            *vector = s.load(&lanes.0);
        }
        unrolled!(key in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            let columns = keys.load::<S, N>(s, first, key);
            for index in 0..N {
                products[key] = s.mul_add(run[index], columns[index], products[key]);
            }
        });
    });
    s.sums(products)
}

/// A head's ALiBi slope, by which its mask is multiplied.
fn slope(max_bias: f32, head: usize, heads: usize) -> f32 {
    let whole = 1 << heads.ilog2();
    let power = match head.checked_sub(whole) {
        None => (head + 1) as f32,
        Some(extra) => extra as f32 + 0.5,
    };
    if max_bias > 0.0 {
        (-max_bias * power / whole as f32).exp2()
    } else {
        1.0
    }
}

/// Replaces each score by its exponential, a whole number up to [`ONE`], and finds the normalizers.
/// A row's normalizer is 0 if the row sees no key, and NaN if it has a score that is not finite.
#[inline(always)]
pub fn exponentiate<S: Simd>(s: S, task: &Task, scratch: &mut Scratch, peaks: &[Lanes; MAX_ROWS]) {
    let Scratch {
        blocks,
        scores,
        normalizers,
        ..
    } = scratch;
    let (rows, queries) = (task.rows(), task.queries.len());
    let mut tops = [0.0; MAX_ROWS];
    let mut totals = [[0u64; LANES]; MAX_ROWS];
    for row in 0..rows {
        let sink = task
            .operands
            .sinks
            .map(|sinks| sinks[task.heads.start + row / queries]);
        let sink = sink.unwrap_or(f32::NEG_INFINITY).min(f32::INFINITY);
        tops[row] = peaks[row].0.into_iter().fold(sink, f32::max);
        totals[row][0] = s.store_words(exponentials(s, s.splat(sink), tops[row]))[0].into();
    }
    for index in 0..blocks.len() {
        let masks = blocks.get(index).masks.iter().cycle();
        for (row, (scores, mask)) in scores[index * rows..][..rows]
            .iter_mut()
            .zip(masks)
            .enumerate()
        {
            if !is_hidden(mask) {
                let words = exponentials(s, s.load(&scores.0), tops[row]);
                scores.0 = s.store(s.to_floats(words));
                for (total, word) in totals[row].iter_mut().zip(s.store_words(words)) {
                    *total = total.wrapping_add(word.into());
                }
            }
        }
    }
    normalizers.clear();
    normalizers.extend(
        tops[..rows]
            .iter()
            .zip(&totals)
            .map(|(&top, totals)| match top {
                f32::NEG_INFINITY => 0.0,
                f32::INFINITY => f32::NAN,
                _ => 1.0 / totals.iter().sum::<u64>() as f32,
            }),
    );
}

#[inline(always)]
fn exponentials<S: Simd>(s: S, scores: S::Floats, top: f32) -> S::Words {
    s.round(s.mul(math::exp(s, s.sub(scores, s.splat(top))), s.splat(ONE)))
}
