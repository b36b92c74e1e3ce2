//! Q6_K: 16 groups of 16 weights, each `scale * group_scale * (code - 32)`, with 6-bit codes.

use std::array::from_fn;
use std::slice::from_mut;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Halves, Words, add_scaled, add_totals, bits, dot, field, half, half_bits, offsets, plus_total,
    set_lane, stream, stream_halves, word_bits,
};
use crate::inputs::Block256;
use crate::simd::Simd;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q6K {
    scale: Halves,
    quarters: [Quarter; 4],
}

/// Four groups.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Quarter {
    scales: Words,
    codes: [SixBits; 4],
}

/// A group's four words of codes. The last is spread over the top two bits of the others' bytes.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SixBits([Words; 3]);

impl SixBits {
    #[inline(always)]
    fn set_row(&mut self, lane: usize, codes: [u32; 4]) {
        for (index, word) in self.0.iter_mut().enumerate() {
            word[lane] = codes[index] | (codes[3] << (6 - 2 * index)) & 0xc0c0_c0c0;
        }
    }

    #[inline(always)]
    fn codes<S: Simd>(&self, s: S, index: usize) -> S::Words {
        if let Some(words) = self.0.get(index) {
            return field(s, stream(s, words, true), 0, 6, 0);
        }
        let mut codes = s.splat_word(0);
        unrolled!(part in [0, 1, 2] {
            codes = s.or(codes, field(s, s.load_words(&self.0[part]), 6, 2, 2 * part));
        });
        codes
    }
}

fn scaled_code(block: &[u8], column: usize) -> i32 {
    let (half, at) = (column / 128, column % 128);
    let low = bits(block[64 * half + at % 64], at / 64 * 4, 4);
    let high = bits(block[128 + 32 * half + at % 32], at / 32 * 2, 2);
    i32::from(block[192 + column / 16].cast_signed()) * (low + 16 * high - 32)
}

impl Tile for Q6K {
    type Input = Block256;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        let codes = |word: usize| {
            let (half, at) = (word / 32, word % 32);
            word_bits(block, 16 * half + at % 16, at / 16 * 4, 4)
                | word_bits(&block[128..], 8 * half + at % 8, at / 8 * 2, 2) << 4
        };
        for (index, quarter) in self.quarters.iter_mut().enumerate() {
            set_lane(
                from_mut(&mut quarter.scales),
                lane,
                &block[192 + 4 * index..],
            );
            for (group, words) in quarter.codes.iter_mut().enumerate() {
                words.set_row(lane, from_fn(|step| codes(16 * index + 4 * group + step)));
            }
        }
        self.scale[lane] = half_bits(&block[208..]);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block256; N],
        sums: &mut [S::Floats; N],
    ) {
        let (scale, mut totals) = (stream_halves(s, &self.scale), [s.splat_word(0); N]);
        for (index, quarter) in self.quarters.iter().enumerate() {
            let scales = stream(s, &quarter.scales, true);
            unrolled!(group in [0, 1, 2, 3] {
                let mut partials = offsets(s, inputs, 4 * index + group);
                unrolled!(step in [0, 1, 2, 3] {
                    let codes = quarter.codes[group].codes(s, step);
                    dot(s, &mut partials, codes, inputs, 16 * index + 4 * group + step);
                });
                add_scaled(s, &mut totals, partials, scales, group);
            });
        }
        add_totals(s, sums, totals, scale, inputs);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        half(&block[208..]) * scaled_code(block, column) as f32
    }

    fn reference(block: &[u8], input: &Block256, sum: f32) -> f32 {
        let total = input.dot(|column| scaled_code(block, column));
        plus_total(sum, total, half(&block[208..]), input.scale)
    }
}
