//! A product's input, quantised to bytes in blocks that match those of its weights.

use std::fmt::Debug;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute};

use crate::math;
use crate::simd::{LANES, Lanes, Simd};

/// Four neighbouring columns, which a dot product takes at once.
pub type Codes = [i8; 4];

/// The forms that an input can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Floats,
    Block32,
    Block256,
}

/// A block of [`Self::COLUMNS`] columns of an input, in one form.
pub trait Input: FromBytes + IntoBytes + Immutable + KnownLayout + Debug {
    const FORM: Form;
    const COLUMNS: usize;

    /// The scalar reference, from which the other fields of a block follow.
    fn reference(values: &[f32]) -> Self;
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Block32 {
    pub codes: [Codes; 8],
    pub scale: f32,
    pub sum: i32,
    /// The initial value of a dot product with weights whose codes are 16 too high.
    pub offset: [i16; 2],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Block256 {
    pub codes: [Codes; 64],
    pub scale: f32,
    /// The sum of each 32 codes, in the order 0 and 2, 1 and 3, 4 and 6, 5 and 7.
    pub sums: [[i16; 2]; 4],
    /// For each 16 codes, the initial value of a dot product with codes that are 32 too high.
    pub offsets: [[i16; 2]; 16],
}

impl Form {
    pub const ALL: [Self; 3] = [Self::Floats, Self::Block32, Self::Block256];

    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Floats => columns * size_of::<f32>(),
            Self::Block32 => columns / 32 * size_of::<Block32>(),
            Self::Block256 => columns / 256 * size_of::<Block256>(),
        }
    }

    /// Converts a row to this form. `out` has the [size](Self::row_bytes) of a row, aligned to 4.
    #[inline(always)]
    pub fn convert<S: Simd>(self, s: S, row: &[Lanes], out: &mut [u8]) {
        const FITS: &str = "it has room for whole blocks";
        match self {
            Self::Floats => out.copy_from_slice(&row.as_bytes()[..out.len()]),
            Self::Block32 => {
                let blocks = <[Block32]>::mut_from_bytes(out).expect(FITS);
                for (block, values) in blocks.iter_mut().zip(row.as_chunks::<2>().0) {
                    let (codes, scale) = quantize(s, values);
                    *block = Block32::new(transmute!(codes), scale);
                }
            }
            Self::Block256 => {
                let blocks = <[Block256]>::mut_from_bytes(out).expect(FITS);
                for (block, values) in blocks.iter_mut().zip(row.as_chunks::<16>().0) {
                    let (codes, scale) = quantize(s, values);
                    *block = Block256::new(transmute!(codes), scale);
                }
            }
        }
    }
}

/// The scale of a block, and the factor that turns its values into codes. A block with an infinity
/// or a NaN has no codes, and its scale makes its products NaN. Tiny values have no codes either.
#[inline(always)]
fn scales(peak: f32) -> (f32, Option<f32>) {
    let factor = 127.0 / peak;
    (peak / 127.0, factor.is_normal().then_some(factor))
}

/// Codes from -127 to 127, and their scale.
#[inline(always)]
pub fn quantize<S: Simd, const N: usize>(s: S, values: &[Lanes; N]) -> ([[i8; LANES]; N], f32) {
    let mut peak = s.splat_word(0);
    for lanes in values {
        peak = math::peak(s, peak, s.load(&lanes.0));
    }
    let (scale, factor) = scales(math::highest(s, peak));
    let mut codes = [[0; LANES]; N];
    if let Some(factor) = factor {
        for (codes, lanes) in codes.iter_mut().zip(values) {
            *codes = s.store_bytes(s.round(s.mul(s.load(&lanes.0), s.splat(factor))));
        }
    }
    (codes, scale)
}

#[expect(clippy::cast_possible_truncation, reason = "no code is past 127")]
fn reference<const N: usize>(values: &[f32]) -> ([i8; N], f32) {
    let peak = values
        .iter()
        .map(|value| value.abs())
        .max_by(f32::total_cmp);
    let (scale, factor) = scales(peak.unwrap_or(0.0));
    let code = |column: usize| factor.map_or(0, |it| (values[column] * it).round_ties_even() as i8);
    (std::array::from_fn(code), scale)
}

/// The sums of the two halves of a partial dot product with ones.
#[inline(always)]
fn halves(words: &[Codes]) -> [i16; 2] {
    let mut sums = [0i16; 4];
    for word in words {
        for (sum, &code) in sums.iter_mut().zip(word) {
            *sum = sum.wrapping_add(code.into());
        }
    }
    [sums[0].wrapping_add(sums[1]), sums[2].wrapping_add(sums[3])]
}

impl Block32 {
    #[inline(always)]
    fn new(codes: [Codes; 8], scale: f32) -> Self {
        let [low, high] = halves(&codes);
        Self {
            codes,
            scale,
            sum: i32::from(low) + i32::from(high),
            offset: [low.wrapping_mul(-16), high.wrapping_mul(-16)],
        }
    }

    pub fn dot(&self, weight: impl Fn(usize) -> i32) -> i32 {
        dot(&self.codes, weight)
    }
}

impl Block256 {
    #[inline(always)]
    fn new(codes: [Codes; 64], scale: f32) -> Self {
        let (mut offsets, mut sums) = ([[0; 2]; 16], [0i16; 8]);
        for (index, words) in codes.as_chunks::<4>().0.iter().enumerate() {
            let [low, high] = halves(words);
            offsets[index] = [low.wrapping_mul(-32), high.wrapping_mul(-32)];
            sums[index / 2] = sums[index / 2].wrapping_add(low).wrapping_add(high);
        }
        let [a, b, c, d, e, f, g, h] = sums;
        Self {
            codes,
            scale,
            sums: [[a, c], [b, d], [e, g], [f, h]],
            offsets,
        }
    }

    pub fn dot(&self, weight: impl Fn(usize) -> i32) -> i32 {
        dot(&self.codes, weight)
    }
}

fn dot(codes: &[Codes], weight: impl Fn(usize) -> i32) -> i32 {
    let columns = codes.as_flattened().iter().enumerate();
    columns
        .map(|(column, &code)| weight(column) * i32::from(code))
        .sum()
}

impl Input for f32 {
    const FORM: Form = Form::Floats;
    const COLUMNS: usize = 1;

    fn reference(values: &[f32]) -> Self {
        values[0]
    }
}

impl Input for Block32 {
    const FORM: Form = Form::Block32;
    const COLUMNS: usize = 32;

    fn reference(values: &[f32]) -> Self {
        let (codes, scale) = reference::<32>(values);
        Self::new(transmute!(codes), scale)
    }
}

impl Input for Block256 {
    const FORM: Form = Form::Block256;
    const COLUMNS: usize = 256;

    fn reference(values: &[f32]) -> Self {
        let (codes, scale) = reference::<256>(values);
        Self::new(transmute!(codes), scale)
    }
}
