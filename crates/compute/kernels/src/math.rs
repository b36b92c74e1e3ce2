//! Functions of floats, built from ops that round alike on every instruction set.

use std::f32::consts::LOG2_E;

use crate::simd::{LANES, Simd};

/// The arguments for which `exp` is a normal number.
const EXP_RANGE: [f32; 2] = [-86.0, 88.0];
/// ln 2, as a part that multiplies exactly and the rest.
const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
/// Taylor's series, from the sixth power down.
const SERIES: [f32; 7] = [
    1.0 / 720.0,
    1.0 / 120.0,
    1.0 / 24.0,
    1.0 / 6.0,
    0.5,
    1.0,
    1.0,
];

/// `e^x`, to 3 parts in 10^7. `x` is clamped to [`EXP_RANGE`], and a NaN to its low end.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let x = s.min(s.max(x, s.splat(EXP_RANGE[0])), s.splat(EXP_RANGE[1]));
    let power = s.round(s.mul(x, s.splat(LOG2_E)));
    let whole = s.to_floats(power);
    let rest = s.mul_add(whole, s.splat(-LN_2[0]), x);
    let rest = s.mul_add(whole, s.splat(-LN_2[1]), rest);
    let mut sum = s.splat(SERIES[0]);
    for &term in &SERIES[1..] {
        sum = s.mul_add(sum, rest, s.splat(term));
    }
    s.with_bits(s.wrapping_add(s.bits(sum), s.shift_left(power, 23)))
}

/// `SiLU(gate) * x`.
#[inline(always)]
pub fn gated<S: Simd>(s: S, gate: S::Floats, x: S::Floats) -> S::Floats {
    let falling = exp(s, s.sub(s.splat(0.0), gate));
    s.mul(s.div(gate, s.add(s.splat(1.0), falling)), x)
}

/// `tanh(x)`, or NaN unless `x` is finite.
#[inline(always)]
pub fn tanh<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let (rising, one) = (exp(s, s.add(x, x)), s.splat(1.0));
    s.add(s.div(s.sub(rising, one), s.add(rising, one)), s.sub(x, x))
}

/// The greater of `peak` and the bits of `|x|`. Compared as integers, NaN is above infinity.
#[inline(always)]
pub fn peak<S: Simd>(s: S, peak: S::Words, x: S::Floats) -> S::Words {
    s.max_signed(peak, s.and(s.bits(x), s.splat_word(u32::MAX >> 1)))
}

/// The greatest lane of a [`peak`].
#[inline(always)]
pub fn highest<S: Simd>(s: S, peak: S::Words) -> f32 {
    let lanes: [u32; LANES] = s.store_words(peak);
    f32::from_bits(lanes.into_iter().fold(0, u32::max))
}
