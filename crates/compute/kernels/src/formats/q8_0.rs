//! Q8_0: a weight is `scale * code`, with codes that are signed bytes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Halves, Unpack, Words, accumulate_signed, half, half_bits, plus_total, set_lane, stream,
    stream_halves,
};
use crate::inputs::Block32;
use crate::simd::Simd;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q8_0 {
    scale: Halves,
    codes: [Words; 8],
}

impl Unpack for Q8_0 {
    #[inline(always)]
    fn codes<S: Simd>(&self, s: S, index: usize) -> S::Words {
        stream(s, &self.codes[index], true)
    }
}

impl Tile for Q8_0 {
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
        accumulate_signed(s, self, stream_halves(s, &self.scale), inputs, sums);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        half(block) * f32::from(block[2 + column].cast_signed())
    }

    fn reference(block: &[u8], input: &Block32, sum: f32) -> f32 {
        let total = input.dot(|column| block[2 + column].cast_signed().into());
        plus_total(sum, total, half(block), input.scale)
    }
}
