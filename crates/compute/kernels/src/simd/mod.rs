//! The thin vector type that every kernel is written over.
//!
//! A vector has 16 lanes on every instruction set, and each op is exact or rounds as IEEE 754 says.
//! So a kernel gives the same bits on all of them.
//!
//! Code that takes a [`Simd`] must be `#[inline(always)]`, and keep vectors out of closures. It is
//! then compiled inside [`Isa::run`], where the instructions are enabled.

/// Implements methods whose bodies are intrinsics of the instruction set that `self` proves.
macro_rules! intrinsics {
    ($(fn $name:ident($self:ident, $($argument:tt: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name($self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only where the CPU has these instructions, each load reads just
            // the array that it is given, and each transmutation is between plain numbers.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const LANES: usize = 16;

/// A vector's worth of floats in memory, inside one cache line.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(64))]
pub struct Lanes(pub [f32; LANES]);

/// Proof that the CPU has an instruction set, and its ops.
pub trait Simd: Copy {
    type Floats: Copy;
    /// 32-bit integers, or four bytes in each lane.
    type Words: Copy;

    /// How many tokens' sums fit in the registers at once: 4 or 8.
    const TOKENS: usize;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn store(self, a: Self::Floats) -> [f32; LANES];
    fn load_halves(self, halves: &[u16; LANES]) -> Self::Floats;
    fn store_halves(self, a: Self::Floats) -> [u16; LANES];
    fn load_bytes(self, bytes: &[i8; LANES]) -> Self::Floats;

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `b` unless `a` is less, so a NaN in `a` gives `b`.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` unless `a` is greater.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a`, but minus infinity wherever `mask` is.
    fn masked(self, a: Self::Floats, mask: Self::Floats) -> Self::Floats;
    /// Each vector's sum, in its own lane. Lane `i` is added to lane `i + 8`, then to `i + 4`, then
    /// to `i + 2`, and then the last two.
    fn sums(self, vectors: [Self::Floats; LANES]) -> Self::Floats;

    /// Rounds to the nearest integer, ties to even. Unspecified if the integer does not fit.
    fn round(self, a: Self::Floats) -> Self::Words;
    fn to_floats(self, a: Self::Words) -> Self::Floats;
    fn bits(self, a: Self::Floats) -> Self::Words;
    fn with_bits(self, a: Self::Words) -> Self::Floats;

    fn splat_word(self, value: u32) -> Self::Words;
    fn load_words(self, words: &[u32; LANES]) -> Self::Words;
    fn store_words(self, a: Self::Words) -> [u32; LANES];
    /// Narrows to bytes. Each lane must fit.
    fn store_bytes(self, a: Self::Words) -> [i8; LANES];
    fn wrapping_add(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn max_signed(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// `count` must be under 32.
    fn shift_left(self, a: Self::Words, count: usize) -> Self::Words;
    fn shift_right(self, a: Self::Words, count: usize) -> Self::Words;
    /// Replaces each byte, which must be under 16, by that entry of `table`.
    fn lookup(self, table: &[u8; 16], a: Self::Words) -> Self::Words;

    /// Begins a partial dot product. It has two halves: of each lane's bytes 0 and 1, and of its
    /// bytes 2 and 3. Each half must end up within an `i16`, though it may wrap on the way.
    fn dot_start(self, halves: [i16; 2]) -> Self::Words;
    /// Adds each lane's four codes, which must be under 128, times `x`.
    fn dot(self, partial: Self::Words, codes: Self::Words, x: [i8; 4]) -> Self::Words;
    fn dot_total(self, partial: Self::Words) -> Self::Words;
    /// One byte of each lane, as a signed factor for [`Self::dot_scaled`].
    fn dot_scale(self, scales: Self::Words, byte: usize) -> Self::Words;
    /// `total + partial * scale`.
    fn dot_scaled(
        self,
        total: Self::Words,
        partial: Self::Words,
        scale: Self::Words,
    ) -> Self::Words;
    /// Adds each lane's two `i16`s, times `x`.
    fn dot_pairs(self, total: Self::Words, pairs: Self::Words, x: [i16; 2]) -> Self::Words;

    /// Begins a sum of [`Self::dot_signed`]. `sum` is the total of all `x` that will go into it.
    fn dot_signed_start(self, sum: i32) -> Self::Words;
    /// Adds each lane's four signed bytes times `x`, which must not hold -128.
    fn dot_signed(self, total: Self::Words, bytes: Self::Words, x: [i8; 4]) -> Self::Words;

    /// Prefetches into the L1 cache. Any address is allowed.
    fn prefetch(self, address: *const u8);
    /// Prefetches into the L2 cache. Any address is allowed.
    fn prefetch_far(self, address: *const u8);
}

/// A computation that can be compiled for any instruction set.
pub trait Vectorized {
    fn run<S: Simd>(self, s: S);
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Vnni(avx512::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Isa {
    /// The instruction sets of this CPU, the fastest first.
    pub fn all() -> impl Iterator<Item = Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Kind::Vnni),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Kind::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Kind::Neon),
        ];
        kinds.into_iter().flatten().map(Self)
    }

    pub fn best() -> Option<Self> {
        Self::all().next()
    }

    pub(crate) fn run(self, work: impl Vectorized) {
        // SAFETY: each value is the proof that the CPU has what its function enables.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Kind::Vnni(s) => s.run(work),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512(s) => s.run(work),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2(s) => s.run(work),
                #[cfg(target_arch = "aarch64")]
                Kind::Neon(s) => s.run(work),
            }
        }
    }
}

/// Up to a vector's worth of values, followed by `fill`.
#[inline(always)]
pub fn padded<T: Copy>(values: &[T], fill: T) -> [T; LANES] {
    if let Some(whole) = values.first_chunk() {
        return *whole;
    }
    let mut lanes = [fill; LANES];
    lanes[..values.len()].copy_from_slice(values);
    lanes
}

/// The inverse of [`padded`].
#[inline(always)]
pub fn unpad<T: Copy>(lanes: [T; LANES], values: &mut [T]) {
    match values.first_chunk_mut() {
        Some(whole) => *whole = lanes,
        None => values.copy_from_slice(&lanes[..values.len()]),
    }
}
