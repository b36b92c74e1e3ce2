//! MXFP4: a weight is a 4-bit float, times a power of two that its block shares.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Unpack, Words, accumulate_centered, nibble, nibbles, plus_total, prefetch, set_lane,
};
use crate::inputs::Block32;
use crate::simd::{LANES, Simd};

/// Twice each code's value, plus 16.
const RAISED: [u8; 16] = [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Mxfp4 {
    exponent: [u8; LANES],
    codes: [Words; 4],
}

/// Half of the block's factor: 2 to the power of `exponent - 128`.
#[inline(always)]
fn scale(exponent: u8) -> f32 {
    f32::from_bits(match u32::from(exponent) {
        denormal @ ..2 => 0x0020_0000 << denormal,
        normal => (normal - 1) << 23,
    })
}

/// Twice the value of a column's code.
fn doubled(block: &[u8], column: usize) -> i32 {
    let code = nibble(&block[1..], column);
    let twice = match (code >> 1 & 3, code & 1) {
        (0, mantissa) => mantissa,
        (exponent, mantissa) => (2 + mantissa) << (exponent - 1),
    };
    if code < 8 { twice } else { -twice }
}

impl Unpack for Mxfp4 {
    #[inline(always)]
    fn codes<S: Simd>(&self, s: S, index: usize) -> S::Words {
        s.lookup(&RAISED, nibbles(s, &self.codes, index))
    }
}

impl Tile for Mxfp4 {
    type Input = Block32;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.exponent[lane] = block[0];
        set_lane(&mut self.codes, lane, &block[1..]);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block32; N],
        sums: &mut [S::Floats; N],
    ) {
        prefetch(s, &self.exponent);
        let mut scales = [0.0; LANES];
        for (lane, &exponent) in scales.iter_mut().zip(&self.exponent) {
            *lane = scale(exponent);
        }
        accumulate_centered(s, self, s.load(&scales), inputs, sums);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        doubled(block, column) as f32 * scale(block[0])
    }

    fn reference(block: &[u8], input: &Block32, sum: f32) -> f32 {
        let total = input.dot(|column| doubled(block, column));
        plus_total(sum, total, scale(block[0]), input.scale)
    }
}
