//! Q4_K: 8 groups of 32 weights, each `scale * group_scale * code - min_scale * group_min`.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{
    Halves, Words, add_scaled, add_totals, bits, dot, field, half, half_bits, nibbles, plus_total,
    set_lane, stream, stream_halves, word_bits,
};
use crate::inputs::Block256;
use crate::simd::Simd;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q4K {
    header: BlockHeader,
    /// The [`nibbles`] of each pair of groups.
    codes: [[[Words; 4]; 2]; 4],
}

/// The first 16 bytes of a block, which Q5_K has too.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct BlockHeader {
    scale: Halves,
    min_scale: Halves,
    /// The groups' scales and mins, of 6 bits each.
    groups: [Words; 3],
}

impl BlockHeader {
    pub fn set_row(&mut self, lane: usize, block: &[u8]) {
        (self.scale[lane], self.min_scale[lane]) = (half_bits(block), half_bits(&block[2..]));
        set_lane(&mut self.groups, lane, &block[4..]);
    }

    /// The groups' scales (0) or mins (1), a byte for each.
    #[inline(always)]
    pub fn unpack<S: Simd>(&self, s: S, which: usize) -> [S::Words; 2] {
        let (own, shared) = (
            stream(s, &self.groups[which], true),
            stream(s, &self.groups[2], which == 0),
        );
        [
            field(s, own, 0, 6, 0),
            s.or(field(s, shared, 4 * which, 4, 0), field(s, own, 6, 2, 4)),
        ]
    }

    /// Adds to `sums`. `totals` are the products with the codes, times the groups' scales.
    #[inline(always)]
    pub fn finish<S: Simd, const N: usize>(
        &self,
        s: S,
        totals: [S::Words; N],
        inputs: [&Block256; N],
        sums: &mut [S::Floats; N],
    ) {
        let scale = stream_halves(s, &self.scale);
        add_totals(s, sums, totals, scale, inputs);
        let (mins, mut totals) = (self.unpack(s, 1), [s.splat_word(0); N]);
        unrolled!(pair in [0, 1, 2, 3] {
            let mins = s.and(s.shift_right(mins[pair / 2], pair % 2 * 8), s.splat_word(0x00ff_00ff));
            for token in 0..N {
                totals[token] = s.dot_pairs(totals[token], mins, inputs[token].sums[pair]);
            }
        });
        let scale = s.sub(s.splat(0.0), s.load_halves(&self.min_scale));
        add_totals(s, sums, totals, scale, inputs);
    }

    pub fn reference(block: &[u8], code: impl Fn(usize) -> i32, input: &Block256, sum: f32) -> f32 {
        let of_group = |which, column| Self::factor(block, which, column);
        let total = input.dot(|column| of_group(0, column) * code(column));
        let sum = plus_total(sum, total, half(block), input.scale);
        plus_total(
            sum,
            input.dot(|column| of_group(1, column)),
            0.0 - half(&block[2..]),
            input.scale,
        )
    }

    /// The weight of a column that has this code.
    pub fn weight(block: &[u8], column: usize, code: i32) -> f32 {
        let [scale, min] = [0, 1].map(|which| Self::factor(block, which, column));
        half(block) * (scale * code) as f32 - half(&block[2..]) * min as f32
    }

    /// The scale of a column's group if `which` is 0, and its minimum if that is 1.
    fn factor(block: &[u8], which: usize, column: usize) -> i32 {
        match (column / 32, &block[4 + 4 * which..]) {
            (group @ ..4, own) => bits(own[group], 0, 6),
            (group, own) => bits(block[8 + group], 4 * which, 4) + 16 * bits(own[group - 4], 6, 2),
        }
    }
}

/// The low 4 bits of a column's code.
pub fn low_bits(bytes: &[u8], column: usize) -> i32 {
    bits(
        bytes[column / 64 * 32 + column % 32],
        column / 32 % 2 * 4,
        4,
    )
}

/// Copies the low 4 bits of a group's codes into a lane, as [`nibbles`] reads them.
#[inline(always)]
pub fn set_low_bits(words: &mut [Words; 4], lane: usize, bytes: &[u8], group: usize) {
    let low = |word| word_bits(bytes, group / 2 * 8 + word, group % 2 * 4, 4);
    for (index, word) in words.iter_mut().enumerate() {
        word[lane] = low(index) | low(index + 4) << 4;
    }
}

impl Tile for Q4K {
    type Input = Block256;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.header.set_row(lane, block);
        for (group, words) in self.codes.as_flattened_mut().iter_mut().enumerate() {
            set_low_bits(words, lane, &block[16..], group);
        }
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block256; N],
        sums: &mut [S::Floats; N],
    ) {
        let (scales, mut totals) = (self.header.unpack(s, 0), [s.splat_word(0); N]);
        for (pair, words) in self.codes.iter().enumerate() {
            let (mut partials, scales) = ([[s.dot_start([0; 2]); N]; 2], scales[pair / 2]);
            // Each product waits for the one before it, so where there are registers for both groups, they alternate.
            if S::TOKENS == 8 && N <= 4 {
                unrolled!(word in [0, 4, 1, 5, 2, 6, 3, 7] {
                    unrolled!(odd in [0, 1] {
                        let codes = nibbles(s, &words[odd], word);
                        dot(s, &mut partials[odd], codes, inputs, 16 * pair + 8 * odd + word);
                    });
                });
                unrolled!(odd in [0, 1] {
                    add_scaled(s, &mut totals, partials[odd], scales, pair % 2 * 2 + odd);
                });
                continue;
            }
            unrolled!(odd in [0, 1] {
                unrolled!(word in [0, 4, 1, 5, 2, 6, 3, 7] {
                    let codes = nibbles(s, &words[odd], word);
                    dot(s, &mut partials[odd], codes, inputs, 16 * pair + 8 * odd + word);
                });
                add_scaled(s, &mut totals, partials[odd], scales, pair % 2 * 2 + odd);
            });
        }
        self.header.finish(s, totals, inputs, sums);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        BlockHeader::weight(block, column, low_bits(&block[16..], column))
    }

    fn reference(block: &[u8], input: &Block256, sum: f32) -> f32 {
        BlockHeader::reference(block, |column| low_bits(&block[16..], column), input, sum)
    }
}
