//! Q2_K: 16 groups of 16 weights, each `scale * group_scale * code - min_scale * group_min`.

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
pub struct Q2K {
    scale: Halves,
    min_scale: Halves,
    /// A byte for each group: its scale in the low half, and its min in the high half.
    groups: [Words; 4],
    codes: [[Words; 8]; 2],
}

/// The low two bits of a column's code. Each byte has the bits of four columns that lie 32 apart.
pub fn low_bits(bytes: &[u8], column: usize) -> i32 {
    bits(
        bytes[column / 128 * 32 + column % 32],
        column / 32 % 4 * 2,
        2,
    )
}

impl Tile for Q2K {
    type Input = Block256;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        set_lane(&mut self.groups, lane, block);
        set_lane(self.codes.as_flattened_mut(), lane, &block[16..]);
        (self.scale[lane], self.min_scale[lane]) =
            (half_bits(&block[80..]), half_bits(&block[82..]));
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block256; N],
        sums: &mut [S::Floats; N],
    ) {
        let (mut totals, mut mins) = ([s.splat_word(0); N], [s.splat_word(0); N]);
        for quarter in 0..4 {
            let groups = stream(s, &self.groups[quarter], true);
            unrolled!(group in [0, 1, 2, 3] {
                let mut partials = [s.dot_start([0; 2]); N];
                unrolled!(step in [0, 1, 2, 3] {
                    let (word, run) = (group % 2 * 4 + step, 2 * quarter + group / 2);
                    let codes = s.shift_right(stream(s, &self.codes[quarter / 2][word], group < 2), run % 4 * 2);
                    dot(s, &mut partials, field(s, codes, 0, 2, 0), inputs, 8 * run + word);
                });
                add_scaled(s, &mut totals, partials, field(s, groups, 0, 4, 0), group);
                let partials = offsets(s, inputs, 4 * quarter + group);
                add_scaled(s, &mut mins, partials, field(s, groups, 4, 4, 0), group);
            });
        }
        // The input's offsets are its sums, times -32.
        let min_scale = s.mul(s.load_halves(&self.min_scale), s.splat(1.0 / 32.0));
        let scale = stream_halves(s, &self.scale);
        add_totals(s, sums, totals, scale, inputs);
        add_totals(s, sums, mins, min_scale, inputs);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        let [scale, min] = [0, 4].map(|start| bits(block[column / 16], start, 4) as f32);
        half(&block[80..]) * scale * low_bits(&block[16..], column) as f32
            - half(&block[82..]) * min
    }

    fn reference(block: &[u8], input: &Block256, sum: f32) -> f32 {
        let total =
            input.dot(|column| bits(block[column / 16], 0, 4) * low_bits(&block[16..], column));
        let mins = input.dot(|column| -32 * bits(block[column / 16], 4, 4));
        let sum = plus_total(sum, total, half(&block[80..]), input.scale);
        plus_total(sum, mins, half(&block[82..]) / 32.0, input.scale)
    }
}
