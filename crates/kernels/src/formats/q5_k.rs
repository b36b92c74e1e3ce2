//! Q5_K: Q4_K with a fifth bit in each code.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{Words, add_scaled, bits, dot, field, set_lane, stream};
use super::q4_k::{Head, low_bits};
use crate::inputs::Block256;
use crate::simd::Simd;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q5K {
    head: Head,
    /// Each byte has a bit for each group.
    high: [Words; 8],
    low: [[Words; 8]; 4],
}

impl Tile for Q5K {
    type Input = Block256;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.head.set_row(lane, block);
        set_lane(&mut self.high, lane, &block[16..]);
        set_lane(self.low.as_flattened_mut(), lane, &block[48..]);
    }

    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Block256; N],
        sums: &mut [S::Floats; N],
    ) {
        let (scales, mut totals) = (self.head.unpack(s, 0), [s.splat_word(0); N]);
        for (pair, words) in self.low.iter().enumerate() {
            // A partial product has room for only 16 columns of these codes.
            unrolled!(part in [0, 1, 2, 3] {
                let (odd, mut partials) = (part / 2, [s.dot_start([0; 2]); N]);
                let group = 2 * pair + odd;
                unrolled!(step in [0, 1, 2, 3] {
                    let word = part % 2 * 4 + step;
                    let low = field(s, stream(s, &words[word], word % 2 == odd), 4 * odd, 4, 0);
                    let high = s.shift_right(stream(s, &self.high[word], word == group), 2 * pair);
                    dot(s, &mut partials, s.or(low, field(s, high, odd, 1, 4)), inputs, 8 * group + word);
                });
                add_scaled(s, &mut totals, partials, scales[group / 4], group % 4);
            });
        }
        self.head.finish(s, totals, inputs, sums);
    }

    fn reference(block: &[u8], input: &Block256, sum: f32) -> f32 {
        let high = |column: usize| bits(block[16 + column % 32], column / 32, 1);
        Head::reference(
            block,
            |column| low_bits(&block[48..], column) + 16 * high(column),
            input,
            sum,
        )
    }
}
