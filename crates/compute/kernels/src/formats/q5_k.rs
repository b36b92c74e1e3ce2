//! Q5_K: Q4_K with a fifth bit in each code.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Tile;
use super::parts::{Unpack, add_scaled, bits, dot, word_bits};
use super::q4_k::{BlockHeader, low_bits, set_low_bits};
use super::q5_0::FiveBits;
use crate::inputs::Block256;
use crate::simd::Simd;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Q5K {
    header: BlockHeader,
    /// The codes of each pair of groups.
    codes: [[FiveBits; 2]; 4],
}

fn code(block: &[u8], column: usize) -> i32 {
    low_bits(&block[48..], column) + 16 * bits(block[16 + column % 32], column / 32, 1)
}

impl Tile for Q5K {
    type Input = Block256;

    fn set_row(&mut self, lane: usize, block: &[u8]) {
        self.header.set_row(lane, block);
        for (group, codes) in self.codes.as_flattened_mut().iter_mut().enumerate() {
            let high = |word| word_bits(&block[16..], word, group, 1) << word;
            codes.high[lane] = (0..8).map(high).fold(0, |all, word| all | word);
            set_low_bits(&mut codes.low, lane, &block[48..], group);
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
        for (pair, codes) in self.codes.iter().enumerate() {
            // A partial product has room for only 16 columns of these codes.
            unrolled!(part in [0, 1, 2, 3] {
                let (odd, mut partials) = (part / 2, [s.dot_start([0; 2]); N]);
                let group = 2 * pair + odd;
                unrolled!(step in [0, 1, 2, 3] {
                    let word = part % 2 * 2 + step / 2 + step % 2 * 4;
                    dot(s, &mut partials, codes[odd].codes(s, word), inputs, 8 * group + word);
                });
                add_scaled(s, &mut totals, partials, scales[group / 4], group % 4);
            });
        }
        self.header.finish(s, totals, inputs, sums);
    }

    fn weight(block: &[u8], column: usize) -> f32 {
        BlockHeader::weight(block, column, code(block, column))
    }

    fn reference(block: &[u8], input: &Block256, sum: f32) -> f32 {
        BlockHeader::reference(block, |column| code(block, column), input, sum)
    }
}
