//! Q6_K: 16 groups of 16 weights, each `scale * group_scale * (code - 32)`, with 6-bit codes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Halves, Words, add_scaled, add_totals, bits, dot, field, half, half_bits, offsets, plus_total,
    set_lane, stream, stream_halves,
};
use crate::inputs::Block256;
use crate::simd::Simd;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q6K {
    scale: Halves,
    halves: [Half; 2],
}

/// 128 columns.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Half {
    scales: [Words; 2],
    /// Each byte has the top two bits of four columns that lie 32 apart.
    high: [Words; 8],
    /// Each byte has the low four bits of two columns that lie 64 apart.
    low: [Words; 16],
}

impl Tile for Q6K {
    type Input = Block256;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        for (index, half) in self.halves.iter_mut().enumerate() {
            set_lane(&mut half.low, lane, &block[64 * index..]);
            set_lane(&mut half.high, lane, &block[128 + 32 * index..]);
            set_lane(&mut half.scales, lane, &block[192 + 8 * index..]);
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
        for (index, half) in self.halves.iter().enumerate() {
            unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
                let mut partials = offsets(s, inputs, 8 * index + group);
                unrolled!(step in [0, 1, 2, 3] {
                    let word = 4 * group + step;
                    let low = field(s, stream(s, &half.low[word % 16], word % 2 == word / 16), word / 16 * 4, 4, 0);
                    let high = field(s, stream(s, &half.high[word % 8], step == word / 8), word / 8 * 2, 2, 4);
                    dot(s, &mut partials, s.or(low, high), inputs, 32 * index + word);
                });
                let scales = stream(s, &half.scales[group / 4], group.is_multiple_of(4));
                add_scaled(s, &mut totals, partials, scales, group % 4);
            });
        }
        add_totals(s, sums, totals, scale, inputs);
    }

    fn reference(block: &[u8], input: &Block256, sum: f32) -> f32 {
        let total = input.dot(|column| {
            let (half, at) = (column / 128, column % 128);
            let low = bits(block[64 * half + at % 64], at / 64 * 4, 4);
            let high = bits(block[128 + 32 * half + at % 32], at / 32 * 2, 2);
            i32::from(block[192 + column / 16].cast_signed()) * (low + 16 * high - 32)
        });
        plus_total(sum, total, half(&block[208..]), input.scale)
    }
}
