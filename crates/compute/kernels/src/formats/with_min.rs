//! Q4_1 and Q5_1: a weight is `scale * code + min`, with codes of 4 or 5 bits.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Halves, Unpack, Words, accumulate_centered, add_totals, half, half_bits, nibble, nibbles,
    plus_total, set_lane, stream_halves,
};
use super::q5_0::FiveBits;
use crate::inputs::Block32;
use crate::simd::Simd;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q4_1 {
    head: [Halves; 2],
    codes: [Words; 4],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q5_1 {
    head: [Halves; 2],
    codes: FiveBits,
}

fn set_head([scale, min]: &mut [Halves; 2], lane: usize, block: &[u8]) {
    (scale[lane], min[lane]) = (half_bits(block), half_bits(&block[2..]));
}

/// Accumulates as `scale * (code - 16) + middle`, where `middle` is the weight of code 16.
#[inline(always)]
fn accumulate<S: Simd, const N: usize>(
    s: S,
    [scale, min]: &[Halves; 2],
    codes: &impl Unpack,
    inputs: [&Block32; N],
    sums: &mut [S::Floats; N],
) {
    let scale = stream_halves(s, scale);
    accumulate_centered(s, codes, scale, inputs, sums);
    let middle = s.mul_add(scale, s.splat(16.0), s.load_halves(min));
    let mut totals = [s.splat_word(0); N];
    for token in 0..N {
        totals[token] = s.splat_word(inputs[token].sum.cast_unsigned());
    }
    add_totals(s, sums, totals, middle, inputs);
}

fn reference(block: &[u8], code: fn(&[u8], usize) -> i32, input: &Block32, sum: f32) -> f32 {
    let (scale, total) = (
        half(block),
        input.dot(|column| code(&block[4..], column) - 16),
    );
    let sum = plus_total(sum, total, scale, input.scale);
    plus_total(
        sum,
        input.dot(|_| 1),
        scale.mul_add(16.0, half(&block[2..])),
        input.scale,
    )
}

impl Unpack for Q4_1 {
    #[inline(always)]
    fn codes<S: Simd>(&self, s: S, index: usize) -> S::Words {
        nibbles(s, &self.codes, index)
    }
}

impl Tile for Q4_1 {
    type Input = Block32;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        set_head(&mut self.head, lane, block);
        set_lane(&mut self.codes, lane, &block[4..]);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block32; N],
        sums: &mut [S::Floats; N],
    ) {
        accumulate(s, &self.head, self, inputs, sums);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        half(block) * nibble(&block[4..], column) as f32 + half(&block[2..])
    }

    fn reference(block: &[u8], input: &Block32, sum: f32) -> f32 {
        reference(block, nibble, input, sum)
    }
}

impl Tile for Q5_1 {
    type Input = Block32;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        set_head(&mut self.head, lane, block);
        self.codes.set_row(lane, &block[4..]);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block32; N],
        sums: &mut [S::Floats; N],
    ) {
        accumulate(s, &self.head, &self.codes, inputs, sums);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        half(block) * FiveBits::reference(&block[4..], column) as f32 + half(&block[2..])
    }

    fn reference(block: &[u8], input: &Block32, sum: f32) -> f32 {
        reference(block, FiveBits::reference, input, sum)
    }
}
