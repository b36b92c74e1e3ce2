//! IQ4_NL and IQ4_XS: a 4-bit code names one of 16 unevenly spaced values, which is then scaled.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Halves, Unpack, Words, accumulate_signed, bits, half, half_bits, nibble, nibbles, plus_total,
    set_lane, stream, stream_halves,
};
use crate::inputs::{Block32, Input};
use crate::simd::Simd;

const VALUES: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Nl {
    scale: Halves,
    codes: TableCodes,
}

/// Eight blocks of 32, each of which has a 6-bit factor for the scale that they share.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Xs {
    scale: Halves,
    high_factors: Halves,
    low_factors: Words,
    codes: [TableCodes; 8],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TableCodes([Words; 4]);

impl Unpack for TableCodes {
    #[inline(always)]
    fn codes<S: Simd>(&self, s: S, index: usize) -> S::Words {
        s.lookup(
            zerocopy::transmute_ref!(&VALUES),
            nibbles(s, &self.0, index),
        )
    }
}

fn value(codes: &[u8], column: usize) -> i32 {
    let code = usize::try_from(nibble(codes, column)).expect("it has 4 bits");
    VALUES[code].into()
}

fn total(codes: &[u8], input: &Block32) -> i32 {
    input.dot(|column| value(codes, column))
}

/// The scale of one of the eight parts of an IQ4_XS block.
fn sub_scale(block: &[u8], index: usize) -> f32 {
    let low = bits(block[4 + index / 2], index % 2 * 4, 4);
    half(block) * (low + 16 * bits(block[2 + index / 4], index % 4 * 2, 2) - 32) as f32
}

impl Tile for Nl {
    type Input = Block32;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.scale[lane] = half_bits(block);
        set_lane(&mut self.codes.0, lane, &block[2..]);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block32; N],
        sums: &mut [S::Floats; N],
    ) {
        accumulate_signed(s, &self.codes, stream_halves(s, &self.scale), inputs, sums);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        half(block) * value(&block[2..], column) as f32
    }

    fn reference(block: &[u8], input: &Block32, sum: f32) -> f32 {
        plus_total(sum, total(&block[2..], input), half(block), input.scale)
    }
}

impl Input for [Block32; 8] {
    const FORM: crate::inputs::Form = Block32::FORM;
    const COLUMNS: usize = 256;

    fn reference(values: &[f32]) -> Self {
        std::array::from_fn(|block| Block32::reference(&values[32 * block..][..32]))
    }
}

impl Tile for Xs {
    type Input = [Block32; 8];

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        (self.scale[lane], self.high_factors[lane]) = (half_bits(block), half_bits(&block[2..]));
        set_lane(
            std::slice::from_mut(&mut self.low_factors),
            lane,
            &block[4..],
        );
        for (codes, bytes) in self.codes.iter_mut().zip(block[8..].chunks(16)) {
            set_lane(&mut codes.0, lane, bytes);
        }
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&[Block32; 8]; N],
        sums: &mut [S::Floats; N],
    ) {
        let (scale, low) = (
            stream_halves(s, &self.scale),
            stream(s, &self.low_factors, true),
        );
        let high = s.load_words(&self.high_factors.map(u32::from));
        for (index, codes) in self.codes.iter().enumerate() {
            let low = s.and(s.shift_right(low, 4 * index), s.splat_word(15));
            let high = s.and(s.shift_right(high, 2 * index), s.splat_word(3));
            let factor = s.sub(s.to_floats(s.or(low, s.shift_left(high, 4))), s.splat(32.0));
            let mut blocks = [&inputs[0][index]; N];
            for token in 1..N {
                blocks[token] = &inputs[token][index];
            }
            accumulate_signed(s, codes, s.mul(scale, factor), blocks, sums);
        }
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        let index = column / 32;
        sub_scale(block, index) * value(&block[8 + 16 * index..], column % 32) as f32
    }

    fn reference(block: &[u8], inputs: &[Block32; 8], sum: f32) -> f32 {
        inputs.iter().enumerate().fold(sum, |sum, (index, input)| {
            let total = total(&block[8 + 16 * index..], input);
            plus_total(sum, total, sub_scale(block, index), input.scale)
        })
    }
}
