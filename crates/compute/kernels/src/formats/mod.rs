//! The types of weights that have a product kernel, each in a small file of its own.
//!
//! A tile is one block from each of 16 rows, interleaved so that a row is a vector's lane and
//! nothing is summed across lanes. A strip is the tiles of 16 whole rows. A packed tensor is the
//! strips of each matrix in turn, with the last of each filled up by rows of zeros.
//!
//! A tile should lie in the order that its kernel reads it: skipping about in a tile can cost a
//! quarter of the bandwidth.

mod floats;
mod iq4;
mod mxfp4;
mod parts;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_k;
mod q5_0;
mod q5_k;
mod q6_k;
mod q8_0;
mod with_min;

use ggml_sys::Type;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::inputs::{Form, Input};
use crate::simd::{Isa, LANES, Lanes, Simd, Vectorized};

const WHOLE: &str = "it is whole, aligned blocks";

/// One block from each of 16 rows. It has the size of those blocks.
trait Tile: FromBytes + IntoBytes + Immutable + KnownLayout {
    type Input: Input;

    /// Copies a block, as GGUF stores it, into a lane.
    fn set_row(&mut self, lane: usize, block: &[u8]);

    /// Adds the product with each of `N` tokens to that token's sum.
    fn accumulate<S: Simd, const N: usize>(
        &self,
        s: S,
        inputs: [&Self::Input; N],
        sums: &mut [S::Floats; N],
    );

    /// One weight of GGUF's block. It is rounded at most once, so it has ggml's bits.
    fn weight(block: &[u8], column: usize) -> f32;

    /// The scalar reference for one row and one token, straight from GGUF's block.
    fn reference(block: &[u8], input: &Self::Input, sum: f32) -> f32;
}

/// The kernels for one type of weights.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub(crate) input: Form,
    set_row: fn(&mut [u8], usize, &[u8]),
    multiply: fn(Isa, StripPair<'_>),
    unpack: fn(&[u8], &mut [f32]),
    reference: fn(&[u8], &[f32]) -> f32,
}

/// The products of two strips with some rows of an input. A core reads about a tenth faster from
/// two distant addresses than from one.
pub(crate) struct StripPair<'a> {
    pub strips: [&'a [u8]; 2],
    /// All rows of the input, in the format's input form.
    pub inputs: &'a [u8],
    pub rows: &'a [usize],
    /// For each strip, a sum for each of `rows`.
    pub sums: [&'a mut [Lanes]; 2],
}

impl Format {
    /// The layout's version. Raise it when any tile changes, so that no older cached pack is used.
    pub const LAYOUT: u32 = 2;
    pub const ROWS: usize = LANES;

    pub fn of(r#type: Type) -> Option<Self> {
        Some(match r#type {
            Type::F32 => Self::new::<floats::F32>(),
            Type::F16 => Self::new::<floats::F16>(),
            Type::BF16 => Self::new::<floats::Bf16>(),
            Type::Q4_0 => Self::new::<q4_0::Q4_0>(),
            Type::Q4_1 => Self::new::<with_min::Q4_1>(),
            Type::Q5_0 => Self::new::<q5_0::Q5_0>(),
            Type::Q5_1 => Self::new::<with_min::Q5_1>(),
            Type::Q8_0 => Self::new::<q8_0::Q8_0>(),
            Type::Q2_K => Self::new::<q2_k::Q2K>(),
            Type::Q3_K => Self::new::<q3_k::Q3K>(),
            Type::Q4_K => Self::new::<q4_k::Q4K>(),
            Type::Q5_K => Self::new::<q5_k::Q5K>(),
            Type::Q6_K => Self::new::<q6_k::Q6K>(),
            Type::IQ4_NL => Self::new::<iq4::Nl>(),
            Type::IQ4_XS => Self::new::<iq4::Xs>(),
            Type::MXFP4 => Self::new::<mxfp4::Mxfp4>(),
            _ => return None,
        })
    }

    fn new<T: Tile>() -> Self {
        Self {
            input: T::Input::FORM,
            set_row: |strip, lane, row| {
                let tiles = <[T]>::mut_from_bytes(strip).expect(WHOLE);
                for (tile, block) in tiles
                    .iter_mut()
                    .zip(row.chunks_exact(size_of::<T>() / LANES))
                {
                    tile.set_row(lane, block);
                }
            },
            multiply: |isa, pair| {
                let strips = (pair.strips).map(|it| <[T]>::ref_from_bytes(it).expect(WHOLE));
                isa.run(Multiply { strips, pair });
            },
            unpack: |row, out| {
                let blocks = row.chunks_exact(size_of::<T>() / LANES);
                for (block, out) in blocks.zip(out.chunks_exact_mut(T::Input::COLUMNS)) {
                    for (column, out) in out.iter_mut().enumerate() {
                        *out = T::weight(block, column);
                    }
                }
            },
            reference: |row, input| {
                let blocks = row.chunks_exact(size_of::<T>() / LANES);
                let inputs = input
                    .chunks_exact(T::Input::COLUMNS)
                    .map(T::Input::reference);
                (blocks.zip(inputs))
                    .fold(0.0, |sum, (block, input)| T::reference(block, &input, sum))
            },
        }
    }

    /// Makes a strip of up to 16 rows, in `buffer`. The strip is always as long as 16 rows.
    pub fn pack<'a, 'b>(
        &self,
        rows: impl Iterator<Item = &'a [u8]>,
        buffer: &'b mut Vec<u32>,
    ) -> &'b [u8] {
        buffer.clear();
        for (lane, row) in rows.enumerate() {
            buffer.resize(row.len() * LANES / size_of::<u32>(), 0);
            (self.set_row)(buffer.as_mut_bytes(), lane, row);
        }
        buffer.as_bytes()
    }

    /// Turns a row, as GGUF stores it, into floats.
    pub fn unpack(&self, row: &[u8], out: &mut [f32]) {
        (self.unpack)(row, out);
    }

    /// The scalar reference: what the kernels make of one row of weights and one token, bit for bit.
    pub fn reference(&self, row: &[u8], input: &[f32]) -> f32 {
        (self.reference)(row, input)
    }

    pub(crate) fn multiply(&self, isa: Isa, pair: StripPair<'_>) {
        (self.multiply)(isa, pair);
    }
}

struct Multiply<'a, T> {
    strips: [&'a [T]; 2],
    pair: StripPair<'a>,
}

impl<T: Tile> Vectorized for Multiply<'_, T> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { strips, pair } = self;
        let inputs = <[T::Input]>::ref_from_bytes(pair.inputs).expect(WHOLE);
        // A few tokens are bound by memory, which is faster in two streams. More need the registers.
        if 2 * pair.rows.len() <= S::TOKENS {
            let (rows, sums) = (pair.rows, pair.sums);
            match rows.len() {
                0 => 0,
                1 => multiply::<S, T, 1, 2>(s, strips, inputs, rows, sums),
                3.. if S::TOKENS == 8 => multiply::<S, T, 4, 2>(s, strips, inputs, rows, sums),
                _ => multiply::<S, T, 2, 2>(s, strips, inputs, rows, sums),
            };
            return;
        }
        for (strip, mut sums) in strips.into_iter().zip(pair.sums) {
            let mut rows = pair.rows;
            while !rows.is_empty() {
                let done = match rows.len() {
                    ..=2 => multiply::<S, T, 2, 1>(s, [strip], inputs, rows, [sums]),
                    7.. if S::TOKENS == 8 => {
                        multiply::<S, T, 8, 1>(s, [strip], inputs, rows, [sums])
                    }
                    _ => multiply::<S, T, 4, 1>(s, [strip], inputs, rows, [sums]),
                };
                (rows, sums) = (&rows[done..], &mut sums[done..]);
            }
        }
    }
}

/// Multiplies by the first `N` of `rows`, repeating the last if they are fewer, and takes a tile from each
/// strip in turn. Returns how many rows are done.
#[inline(always)]
fn multiply<S: Simd, T: Tile, const N: usize, const STRIPS: usize>(
    s: S,
    strips: [&[T]; STRIPS],
    inputs: &[T::Input],
    rows: &[usize],
    out: [&mut [Lanes]; STRIPS],
) -> usize {
    let (count, columns) = (rows.len().min(N), strips[0].len());
    let mut tokens = [inputs; N];
    for (token, input) in tokens.iter_mut().enumerate() {
        *input = &inputs[rows[token.min(count - 1)] * columns..][..columns];
    }
    let mut sums = [[s.splat(0.0); N]; STRIPS];
    for column in 0..columns {
        let mut blocks = [&tokens[0][column]; N];
        for token in 1..N {
            blocks[token] = &tokens[token][column];
        }
        for (strip, sums) in strips.into_iter().zip(&mut sums) {
            strip[column].accumulate(s, blocks, sums);
        }
    }
    for (out, sums) in out.into_iter().zip(sums) {
        let mut stored = [Lanes::default(); N];
        for token in 0..N {
            stored[token].0 = s.store(sums[token]);
        }
        for (out, sum) in out.iter_mut().zip(stored) {
            *out = sum;
        }
    }
    count
}
