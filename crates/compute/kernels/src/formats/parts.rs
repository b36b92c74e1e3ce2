//! What the formats have in common.

use half::f16;

use crate::inputs::{Block32, Block256, Codes};
use crate::simd::{LANES, Simd};

/// Four bytes of each row.
pub type Words = [u32; LANES];
/// An F16 of each row.
pub type Halves = [u16; LANES];

/// The prefetch distance for weights, in bytes.
const PREFETCH: usize = 3072;

/// Copies a row's bytes into its lane of `words`.
#[inline(always)]
pub fn set_lane(words: &mut [Words], lane: usize, bytes: &[u8]) {
    for (word, &bytes) in words.iter_mut().zip(bytes.as_chunks().0) {
        word[lane] = u32::from_le_bytes(bytes);
    }
}

/// `count` bits of each byte of that word of a row, from bit `start`.
#[inline(always)]
pub fn word_bits(bytes: &[u8], word: usize, start: usize, count: usize) -> u32 {
    (u32::from_le_bytes(bytes.as_chunks().0[word]) >> start) & (((1 << count) - 1) * 0x0101_0101)
}

#[inline(always)]
pub fn half_bits(bytes: &[u8]) -> u16 {
    u16::from_le_bytes([bytes[0], bytes[1]])
}

pub fn half(bytes: &[u8]) -> f32 {
    f16::from_bits(half_bits(bytes)).to_f32()
}

/// `count` bits of `byte`, from bit `start`.
pub fn bits(byte: u8, start: usize, count: usize) -> i32 {
    i32::from(byte >> start) & ((1 << count) - 1)
}

/// The 4-bit code of a column, where 16 bytes hold the first 16 columns in their low halves.
pub fn nibble(bytes: &[u8], column: usize) -> i32 {
    bits(bytes[column % 16], column / 16 * 4, 4)
}

/// Prefetches the weights [`PREFETCH`] bytes after `part`.
#[inline(always)]
pub fn prefetch<S: Simd, T>(s: S, part: &T) {
    s.prefetch(std::ptr::from_ref(part).cast::<u8>().wrapping_add(PREFETCH));
}

#[inline(always)]
pub fn stream_halves<S: Simd>(s: S, halves: &Halves) -> S::Floats {
    prefetch(s, halves);
    s.load_halves(halves)
}

/// Loads `words`, and on their first load also prefetches.
#[inline(always)]
pub fn stream<S: Simd>(s: S, words: &Words, is_first: bool) -> S::Words {
    if is_first {
        prefetch(s, words);
    }
    s.load_words(words)
}

/// `count` bits of each byte, moved from bit `from` to bit `to`.
#[inline(always)]
pub fn field<S: Simd>(s: S, words: S::Words, from: usize, count: usize, to: usize) -> S::Words {
    let moved = match from.checked_sub(to) {
        Some(down) => s.shift_right(words, down),
        None => s.shift_left(words, to - from),
    };
    s.and(
        moved,
        s.splat_word((((1 << count) - 1) << to) * 0x0101_0101),
    )
}

/// The codes of word `index` of the 8 that [`nibble`]'s 16 bytes hold.
#[inline(always)]
pub fn nibbles<S: Simd>(s: S, words: &[Words; 4], index: usize) -> S::Words {
    field(
        s,
        stream(s, &words[index % 4], index < 4),
        index / 4 * 4,
        4,
        0,
    )
}

pub trait Quantized {
    fn codes(&self, word: usize) -> Codes;
    fn scale(&self) -> f32;
}

impl Quantized for Block32 {
    #[inline(always)]
    fn codes(&self, word: usize) -> Codes {
        self.codes[word]
    }

    #[inline(always)]
    fn scale(&self) -> f32 {
        self.scale
    }
}

impl Quantized for Block256 {
    #[inline(always)]
    fn codes(&self, word: usize) -> Codes {
        self.codes[word]
    }

    #[inline(always)]
    fn scale(&self) -> f32 {
        self.scale
    }
}

/// Adds to each token's partial product: `codes`, times that word of the token's input.
#[inline(always)]
pub fn dot<S: Simd, const N: usize>(
    s: S,
    partials: &mut [S::Words; N],
    codes: S::Words,
    inputs: [&impl Quantized; N],
    word: usize,
) {
    for token in 0..N {
        partials[token] = s.dot(partials[token], codes, inputs[token].codes(word));
    }
}

/// Adds each token's partial product, times one byte of `scales`, to its total.
#[inline(always)]
pub fn add_scaled<S: Simd, const N: usize>(
    s: S,
    totals: &mut [S::Words; N],
    partials: [S::Words; N],
    scales: S::Words,
    byte: usize,
) {
    let scale = s.dot_scale(scales, byte);
    for token in 0..N {
        totals[token] = s.dot_scaled(totals[token], partials[token], scale);
    }
}

/// Each token's partial product with a group of 16 codes that are 32 too high, before any is added.
#[inline(always)]
pub fn offsets<S: Simd, const N: usize>(
    s: S,
    inputs: [&Block256; N],
    group: usize,
) -> [S::Words; N] {
    let mut partials = [s.splat_word(0); N];
    for token in 0..N {
        partials[token] = s.dot_start(inputs[token].offsets[group]);
    }
    partials
}

/// Adds `total * (scale * input_scale)` to each token's sum.
#[inline(always)]
pub fn add_totals<S: Simd, const N: usize>(
    s: S,
    sums: &mut [S::Floats; N],
    totals: [S::Words; N],
    scale: S::Floats,
    inputs: [&impl Quantized; N],
) {
    for token in 0..N {
        let scale = s.mul(scale, s.splat(inputs[token].scale()));
        sums[token] = s.mul_add(s.to_floats(totals[token]), scale, sums[token]);
    }
}

/// The scalar reference for [`add_totals`].
pub fn plus_total(sum: f32, total: i32, scale: f32, input_scale: f32) -> f32 {
    (total as f32).mul_add(scale * input_scale, sum)
}

/// The 32 codes in a block of each row.
pub trait Unpack {
    /// The codes of word `index`, of 8.
    fn codes<S: Simd>(&self, s: S, index: usize) -> S::Words;
}

/// Accumulates a block whose weights are `scale * (code - 16)`, with codes under 32.
#[inline(always)]
pub fn accumulate_centered<S: Simd, const N: usize>(
    s: S,
    tile: &impl Unpack,
    scale: S::Floats,
    inputs: [&Block32; N],
    sums: &mut [S::Floats; N],
) {
    let mut partials = [s.splat_word(0); N];
    for token in 0..N {
        partials[token] = s.dot_start(inputs[token].offset);
    }
    unrolled!(word in [0, 4, 1, 5, 2, 6, 3, 7] {
        dot(s, &mut partials, tile.codes(s, word), inputs, word);
    });
    for partial in &mut partials {
        *partial = s.dot_total(*partial);
    }
    add_totals(s, sums, partials, scale, inputs);
}

/// Accumulates a block whose weights are `scale * code`, with codes that are signed bytes.
#[inline(always)]
pub fn accumulate_signed<S: Simd, const N: usize>(
    s: S,
    tile: &impl Unpack,
    scale: S::Floats,
    inputs: [&Block32; N],
    sums: &mut [S::Floats; N],
) {
    let mut totals = [s.splat_word(0); N];
    for token in 0..N {
        totals[token] = s.dot_signed_start(inputs[token].sum);
    }
    unrolled!(word in [0, 4, 1, 5, 2, 6, 3, 7] {
        let codes = tile.codes(s, word);
        for token in 0..N {
            totals[token] = s.dot_signed(totals[token], codes, inputs[token].codes[word]);
        }
    });
    add_totals(s, sums, totals, scale, inputs);
}
