//! Scalar forms of what the kernels compute, one element at a time and with the same roundings.

#![expect(
    clippy::cast_possible_truncation,
    reason = "each is rounded first, and fits"
)]

use std::f32::consts::LOG2_E;

use ggml_sys::Type;
use half::f16;

pub fn exp(x: f32) -> f32 {
    let x = if x.is_nan() {
        -86.0
    } else {
        x.clamp(-86.0, 88.0)
    };
    let power = (x * LOG2_E).round_ties_even();
    let rest = power.mul_add(2.121_944_4e-4, power.mul_add(-0.693_359_4, x));
    let series = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 720.0, |sum: f32, it| sum.mul_add(rest, 1.0 / it));
    series * 2f32.powi(power as i32)
}

pub fn gated(gate: f32, x: f32) -> f32 {
    gate / (1.0 + exp(0.0 - gate)) * x
}

fn tanh(x: f32) -> f32 {
    let rising = exp(x + x);
    if x.is_finite() {
        (rising - 1.0) / (rising + 1.0)
    } else {
        f32::NAN
    }
}

/// The dot product, as 16 sums of every 16th column.
fn lanes(a: &[f32], b: &[f32]) -> [f32; 16] {
    let mut sums = [0.0; 16];
    for (column, (a, b)) in a.iter().zip(b).enumerate() {
        sums[column % 16] = a.mul_add(*b, sums[column % 16]);
    }
    sums
}

pub fn rms_norm(row: &[f32], epsilon: f32) -> Vec<f32> {
    let mean = lanes(row, row).iter().sum::<f32>() / row.len() as f32;
    row.iter()
        .map(|value| value * (1.0 / (mean + epsilon).sqrt()))
        .collect()
}

pub fn encode(r#type: Type, row: &[f32]) -> Vec<u8> {
    let block = |values: &[f32]| {
        let peak = values
            .iter()
            .map(|it| it.abs())
            .max_by(f32::total_cmp)
            .unwrap();
        let factor = Some(127.0 / peak).filter(|it| it.is_normal());
        let code = |value: &f32| {
            factor
                .map_or(0, |it| (value * it).round_ties_even() as i8)
                .cast_unsigned()
        };
        Vec::from_iter(
            f16::from_f32(peak / 127.0)
                .to_le_bytes()
                .into_iter()
                .chain(values.iter().map(code)),
        )
    };
    match r#type {
        Type::F16 => row
            .iter()
            .flat_map(|&it| f16::from_f32(it).to_le_bytes())
            .collect(),
        _ => row.chunks(32).flat_map(block).collect(),
    }
}

pub fn decode(r#type: Type, bytes: &[u8]) -> Vec<f32> {
    let half = |bytes: &[u8]| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
    let block = |block: &[u8]| {
        Vec::from_iter(
            block[2..]
                .iter()
                .map(|code| f32::from(code.cast_signed()) * half(block)),
        )
    };
    match r#type {
        Type::F16 => bytes.chunks(2).map(half).collect(),
        _ => bytes.chunks(34).flat_map(block).collect(),
    }
}

/// One query of one head, and the keys that it sees.
pub struct Query<'a> {
    pub query: &'a [f32],
    /// Each key, with its value and its mask.
    pub seen: Vec<(&'a [f32], &'a [f32], f32)>,
    pub width: usize,
    pub scale: f32,
    pub cap: f32,
    pub slope: f32,
    pub sink: f32,
}

impl Query<'_> {
    fn score(&self, key: &[f32], mask: f32) -> f32 {
        let mut sums = lanes(self.query, key);
        for half in [8, 4, 2, 1] {
            (0..half).for_each(|lane| sums[lane] += sums[lane + half]);
        }
        let score = match self.cap {
            0.0 => sums[0] * self.scale,
            cap => tanh(sums[0] * (self.scale / cap)) * cap,
        };
        mask.mul_add(self.slope, score)
    }

    pub fn attend(&self) -> Vec<f32> {
        let mut scores = Vec::from_iter(
            self.seen
                .iter()
                .map(|&(key, _, mask)| self.score(key, mask)),
        );
        scores.push(self.sink);
        let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if top == f32::INFINITY || scores.iter().any(|it| it.is_nan()) {
            return vec![f32::NAN; self.width];
        }
        let counts = Vec::from_iter(
            scores
                .iter()
                .map(|it| (exp(it - top) * 2f32.powi(30)).round_ties_even()),
        );
        let share = 1.0 / counts.iter().map(|&it| it as i64).sum::<i64>() as f32;
        let weighed = || {
            counts
                .iter()
                .zip(&self.seen)
                .filter(|(count, _)| **count > 0.0)
        };
        let magnitudes = weighed().flat_map(|(_, (_, value, _))| value.iter().map(|it| it.abs()));
        let peak = magnitudes.max_by(f32::total_cmp).unwrap_or(0.0);
        if !peak.is_finite() {
            return vec![f32::NAN; self.width];
        }
        let units = 2f32.powi(29 - (peak as i64).max(128).ilog2().cast_signed());
        let column = |column: usize| {
            let terms = weighed().map(|(count, (_, value, _))| {
                (count * (share * units) * value[column]).round_ties_even() as i32
            });
            terms.sum::<i32>() as f32 / units
        };
        (0..self.width).map(column).collect()
    }

    /// The textbook's formula, in double precision.
    pub fn ideal(&self) -> Vec<f64> {
        let weight = |&(key, _, mask): &(&[f32], &[f32], f32)| {
            let dot: f64 = key
                .iter()
                .zip(self.query)
                .map(|(&a, &b)| f64::from(a) * f64::from(b))
                .sum();
            let (score, cap) = (dot * f64::from(self.scale), f64::from(self.cap));
            let score = if cap == 0.0 {
                score
            } else {
                cap * (score / cap).tanh()
            };
            (score + f64::from(mask * self.slope)).exp()
        };
        let total = self.seen.iter().map(weight).sum::<f64>() + f64::from(self.sink).exp();
        let column = |column: usize| {
            self.seen
                .iter()
                .map(|it| weight(it) / total * f64::from(it.1[column]))
                .sum()
        };
        (0..self.width).map(column).collect()
    }
}

#[test]
fn exp_is_good_to_three_parts_in_ten_million() {
    for step in -86_000..88_000 {
        let x = step as f32 / 1000.0;
        assert!(
            (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7,
            "at {x}"
        );
    }
}
