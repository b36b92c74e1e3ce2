//! F32, F16 and BF16. A block is one column, and the input stays in F32.

use half::bf16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{Halves, half, half_bits, prefetch, stream_halves};
use crate::simd::{LANES, Simd};

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct F32([f32; LANES]);

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct F16(Halves);

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Bf16(Halves);

#[inline(always)]
fn accumulate<S: Simd, const N: usize>(
    s: S,
    weights: S::Floats,
    inputs: [&f32; N],
    sums: &mut [S::Floats; N],
) {
    for token in 0..N {
        sums[token] = s.mul_add(weights, s.splat(*inputs[token]), sums[token]);
    }
}

fn float(bytes: &[u8]) -> f32 {
    f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

impl Tile for F32 {
    type Input = f32;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.0[lane] = float(block);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&f32; N],
        sums: &mut [S::Floats; N],
    ) {
        prefetch(s, self);
        accumulate(s, s.load(&self.0), inputs, sums);
    }

    fn weight(block: &[u8], _: usize) -> f32 {
        float(block)
    }

    fn reference(block: &[u8], input: &f32, sum: f32) -> f32 {
        float(block).mul_add(*input, sum)
    }
}

impl Tile for F16 {
    type Input = f32;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.0[lane] = half_bits(block);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&f32; N],
        sums: &mut [S::Floats; N],
    ) {
        accumulate(s, stream_halves(s, &self.0), inputs, sums);
    }

    fn weight(block: &[u8], _: usize) -> f32 {
        half(block)
    }

    fn reference(block: &[u8], input: &f32, sum: f32) -> f32 {
        half(block).mul_add(*input, sum)
    }
}

impl Tile for Bf16 {
    type Input = f32;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.0[lane] = half_bits(block);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&f32; N],
        sums: &mut [S::Floats; N],
    ) {
        prefetch(s, self);
        let mut words = [0; LANES];
        for (word, &half) in words.iter_mut().zip(&self.0) {
            *word = u32::from(half) << 16;
        }
        accumulate(s, s.with_bits(s.load_words(&words)), inputs, sums);
    }

    fn weight(block: &[u8], _: usize) -> f32 {
        bf16::from_bits(half_bits(block)).to_f32()
    }

    fn reference(block: &[u8], input: &f32, sum: f32) -> f32 {
        Self::weight(block, 0).mul_add(*input, sum)
    }
}
