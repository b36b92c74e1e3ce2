//! Q5_0: a weight is `scale * (code - 16)`, with 5-bit codes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Halves, Unpack, Words, accumulate_centered, bits, field, half, half_bits, nibble, nibbles,
    plus_total, set_lane, stream, stream_halves,
};
use crate::inputs::Block32;
use crate::simd::Simd;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q5_0 {
    scale: Halves,
    codes: FiveBits,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FiveBits {
    /// Bit `w` of byte `b` is the top bit of column `4 * w + b`.
    pub high: Words,
    pub low: [Words; 4],
}

impl FiveBits {
    /// Copies a row's codes. GGUF has 4 bytes of top bits, in column order, and then the low bits.
    pub fn set_row(&mut self, lane: usize, bytes: &[u8]) {
        let high = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
        // The product sends each of four bits to the bottom of a byte.
        let spread = |word: u32| (((high >> (4 * word) & 15) * 0x0020_4081) & 0x0101_0101) << word;
        self.high[lane] = (0..8).map(spread).fold(0, |all, word| all | word);
        set_lane(&mut self.low, lane, &bytes[4..]);
    }

    pub fn reference(bytes: &[u8], column: usize) -> i32 {
        nibble(&bytes[4..], column) + 16 * bits(bytes[column / 8], column % 8, 1)
    }
}

impl Unpack for FiveBits {
    #[inline(always)]
    fn codes<S: Simd>(&self, s: S, index: usize) -> S::Words {
        let high = field(s, stream(s, &self.high, index == 0), index, 1, 4);
        s.or(nibbles(s, &self.low, index), high)
    }
}

impl Tile for Q5_0 {
    type Input = Block32;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.scale[lane] = half_bits(block);
        self.codes.set_row(lane, &block[2..]);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block32; N],
        sums: &mut [S::Floats; N],
    ) {
        accumulate_centered(s, &self.codes, stream_halves(s, &self.scale), inputs, sums);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        half(block) * (FiveBits::reference(&block[2..], column) - 16) as f32
    }

    fn reference(block: &[u8], input: &Block32, sum: f32) -> f32 {
        let total = input.dot(|column| FiveBits::reference(&block[2..], column) - 16);
        plus_total(sum, total, half(block), input.scale)
    }
}
