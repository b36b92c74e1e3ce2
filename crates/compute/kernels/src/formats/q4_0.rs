//! Q4_0: a weight is `scale * (code - 8)`, with 4-bit codes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Halves, Unpack, Words, accumulate_centered, half, half_bits, nibble, nibbles, plus_total,
    set_lane, stream_halves,
};
use crate::inputs::Block32;
use crate::simd::Simd;

const RAISED: [u8; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q4_0 {
    scale: Halves,
    codes: [Words; 4],
}

impl Unpack for Q4_0 {
    #[inline(always)]
    fn codes<S: Simd>(&self, s: S, index: usize) -> S::Words {
        s.lookup(&RAISED, nibbles(s, &self.codes, index))
    }
}

impl Tile for Q4_0 {
    type Input = Block32;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.scale[lane] = half_bits(block);
        set_lane(&mut self.codes, lane, &block[2..]);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block32; N],
        sums: &mut [S::Floats; N],
    ) {
        accumulate_centered(s, self, stream_halves(s, &self.scale), inputs, sums);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        half(block) * (nibble(&block[2..], column) - 8) as f32
    }

    fn reference(block: &[u8], input: &Block32, sum: f32) -> f32 {
        let total = input.dot(|column| nibble(&block[2..], column) - 8);
        plus_total(sum, total, half(block), input.scale)
    }
}
