//! Q3_K: 16 groups of 16 weights, each `scale * (group_scale - 32) * (code - 4)`, with 3-bit codes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Halves, Words, add_scaled, add_totals, bits, dot, field, half, half_bits, offsets, plus_total,
    set_lane, stream, stream_halves,
};
use super::q2_k::low_bits;
use crate::inputs::Block256;
use crate::simd::Simd;

/// Each code, plus 28.
const RAISED: [u8; 16] = [28, 29, 30, 31, 32, 33, 34, 35, 0, 0, 0, 0, 0, 0, 0, 0];
/// The top two bits of a group's scale, less 32, as the top of a signed byte.
const TOPS: [u8; 16] = [0xe0, 0xf0, 0x00, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q3K {
    scale: Halves,
    /// The low four bits of the groups' scales, and in the last word their top two.
    groups: [Words; 3],
    /// Each byte has the top bits of eight columns that lie 32 apart.
    high: [Words; 8],
    low: [[Words; 8]; 2],
}

fn scaled_code(block: &[u8], column: usize) -> i32 {
    let group = column / 16;
    let scale = bits(block[96 + group % 8], group / 8 * 4, 4)
        + 16 * bits(block[104 + group % 4], group / 4 * 2, 2);
    let code = low_bits(&block[32..], column) + 4 * bits(block[column % 32], column / 32, 1);
    (scale - 32) * (code - 4)
}

impl Tile for Q3K {
    type Input = Block256;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        set_lane(&mut self.high, lane, block);
        set_lane(self.low.as_flattened_mut(), lane, &block[32..]);
        set_lane(&mut self.groups, lane, &block[96..]);
        self.scale[lane] = half_bits(&block[108..]);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block256; N],
        sums: &mut [S::Floats; N],
    ) {
        let (scale, mut totals) = (stream_halves(s, &self.scale), [s.splat_word(0); N]);
        for quarter in 0..4 {
            let low = s.shift_right(stream(s, &self.groups[quarter % 2], true), quarter / 2 * 4);
            let tops = s.shift_right(stream(s, &self.groups[2], true), 2 * quarter);
            let scales = s.or(
                field(s, low, 0, 4, 0),
                s.lookup(&TOPS, field(s, tops, 0, 2, 0)),
            );
            unrolled!(group in [0, 1, 2, 3] {
                let mut partials = offsets(s, inputs, 4 * quarter + group);
                unrolled!(step in [0, 1, 2, 3] {
                    let (word, run) = (group % 2 * 4 + step, 2 * quarter + group / 2);
                    let low = s.shift_right(stream(s, &self.low[quarter / 2][word], group < 2), run % 4 * 2);
                    let high = s.shift_right(stream(s, &self.high[word], group >= 2), run);
                    let codes = s.lookup(&RAISED, s.or(field(s, low, 0, 2, 0), field(s, high, 0, 1, 2)));
                    dot(s, &mut partials, codes, inputs, 8 * run + word);
                });
                add_scaled(s, &mut totals, partials, scales, group);
            });
        }
        add_totals(s, sums, totals, scale, inputs);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        half(&block[108..]) * scaled_code(block, column) as f32
    }

    fn reference(block: &[u8], input: &Block256, sum: f32) -> f32 {
        let total = input.dot(|column| scaled_code(block, column));
        plus_total(sum, total, half(&block[108..]), input.scale)
    }
}
