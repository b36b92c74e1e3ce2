//! AVX-512. A vector is one register. With VNNI a partial dot product is whole 32-bit lanes.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use zerocopy::transmute as cast;

use super::avx2::BYTE_TO_TOPS;
use super::{LANES, Simd, Vectorized};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        use platform::InstructionSet::{Avx512, Avx512Vnni};
        let set = if VNNI { Avx512Vnni } else { Avx512 };
        set.is_present().then_some(Self(()))
    }
}

impl Avx512<true> {
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
    pub fn run(self, work: impl Vectorized) {
        work.run(self);
    }
}

impl Avx512<false> {
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    pub fn run(self, work: impl Vectorized) {
        work.run(self);
    }
}

/// Keeps the compiler from regrouping a chain of sums or hoisting its loads. Either spills registers.
#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut sum: __m512i) -> __m512i {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(zmm_reg) sum, options(nostack, preserves_flags)) };
    sum
}

#[inline]
#[target_feature(enable = "avx512f")]
fn sums(vectors: &[Floats; LANES]) -> Floats {
    let eights = |index: usize| {
        let (a, b) = (vectors[index], vectors[index + 4]);
        _mm512_add_ps(
            _mm512_shuffle_f32x4::<0x44>(a, b),
            _mm512_shuffle_f32x4::<0xee>(a, b),
        )
    };
    let fours = |index: usize| {
        let (a, b) = (eights(index), eights(index + 8));
        _mm512_add_ps(
            _mm512_shuffle_f32x4::<0x88>(a, b),
            _mm512_shuffle_f32x4::<0xdd>(a, b),
        )
    };
    let twos = |index: usize| {
        let (a, b) = (fours(index), fours(index + 1));
        _mm512_add_ps(
            _mm512_shuffle_ps::<0x44>(a, b),
            _mm512_shuffle_ps::<0xee>(a, b),
        )
    };
    let (a, b) = (twos(0), twos(2));
    _mm512_add_ps(
        _mm512_shuffle_ps::<0x88>(a, b),
        _mm512_shuffle_ps::<0xdd>(a, b),
    )
}

type Floats = __m512;
type Words = __m512i;

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Floats = Floats;
    type Words = Words;

    const TOKENS: usize = 8;

    intrinsics! {
        fn splat(self, value: f32) -> Floats { _mm512_set1_ps(value) }
        fn load(self, values: &[f32; LANES]) -> Floats { _mm512_loadu_ps(values.as_ptr()) }
        fn store(self, a: Floats) -> [f32; LANES] { transmute(a) }
        fn load_halves(self, halves: &[u16; LANES]) -> Floats {
            _mm512_cvtph_ps(_mm256_loadu_si256(halves.as_ptr().cast()))
        }
        fn store_halves(self, a: Floats) -> [u16; LANES] {
            transmute(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
        fn load_bytes(self, bytes: &[i8; LANES]) -> Floats {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes.as_ptr().cast())))
        }

        fn add(self, a: Floats, b: Floats) -> Floats { _mm512_add_ps(a, b) }
        fn sub(self, a: Floats, b: Floats) -> Floats { _mm512_sub_ps(a, b) }
        fn mul(self, a: Floats, b: Floats) -> Floats { _mm512_mul_ps(a, b) }
        fn div(self, a: Floats, b: Floats) -> Floats { _mm512_div_ps(a, b) }
        fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats { _mm512_fmadd_ps(a, b, c) }
        fn min(self, a: Floats, b: Floats) -> Floats { _mm512_min_ps(a, b) }
        fn max(self, a: Floats, b: Floats) -> Floats { _mm512_max_ps(a, b) }
        fn masked(self, a: Floats, mask: Floats) -> Floats {
            let hidden = _mm512_set1_ps(f32::NEG_INFINITY);
            _mm512_mask_mov_ps(a, _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(mask, hidden), hidden)
        }
        fn sums(self, vectors: [Floats; LANES]) -> Floats { sums(&vectors) }

        fn round(self, a: Floats) -> Words { _mm512_cvtps_epi32(a) }
        fn to_floats(self, a: Words) -> Floats { _mm512_cvtepi32_ps(a) }
        fn bits(self, a: Floats) -> Words { _mm512_castps_si512(a) }
        fn with_bits(self, a: Words) -> Floats { _mm512_castsi512_ps(a) }

        fn splat_word(self, value: u32) -> Words { _mm512_set1_epi32(value.cast_signed()) }
        fn load_words(self, words: &[u32; LANES]) -> Words { _mm512_loadu_si512(words.as_ptr().cast()) }
        fn store_words(self, a: Words) -> [u32; LANES] { transmute(a) }
        fn store_bytes(self, a: Words) -> [i8; LANES] { transmute(_mm512_cvtepi32_epi8(a)) }
        fn wrapping_add(self, a: Words, b: Words) -> Words { _mm512_add_epi32(a, b) }
        fn max_signed(self, a: Words, b: Words) -> Words { _mm512_max_epi32(a, b) }
        fn and(self, a: Words, b: Words) -> Words { _mm512_and_si512(a, b) }
        fn or(self, a: Words, b: Words) -> Words { _mm512_or_si512(a, b) }
        fn shift_left(self, a: Words, count: usize) -> Words {
            _mm512_sllv_epi32(a, self.splat_word(u32::try_from(count).unwrap_or(0)))
        }
        fn shift_right(self, a: Words, count: usize) -> Words {
            _mm512_srlv_epi32(a, self.splat_word(u32::try_from(count).unwrap_or(0)))
        }
        fn lookup(self, table: &[u8; 16], a: Words) -> Words {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), a)
        }

        fn dot_start(self, halves: [i16; 2]) -> Words {
            let halves = self.splat_word(cast!(halves));
            if VNNI { _mm512_madd_epi16(halves, _mm512_set1_epi16(1)) } else { halves }
        }
        fn dot(self, partial: Words, codes: Words, x: [i8; 4]) -> Words {
            let x = self.splat_word(cast!(x));
            match VNNI {
                true => _mm512_dpbusd_epi32(partial, codes, x),
                false => opaque(_mm512_add_epi16(partial, _mm512_maddubs_epi16(codes, x))),
            }
        }
        fn dot_total(self, partial: Words) -> Words {
            if VNNI { partial } else { _mm512_madd_epi16(partial, _mm512_set1_epi16(1)) }
        }
        fn dot_scale(self, scales: Words, byte: usize) -> Words {
            match VNNI {
                true => _mm512_srai_epi32::<24>(self.shift_left(scales, 24 - 8 * byte)),
                false => {
                    let order = _mm_loadu_si128(BYTE_TO_TOPS[byte].as_ptr().cast());
                    _mm512_srai_epi16::<8>(_mm512_shuffle_epi8(scales, _mm512_broadcast_i32x4(order)))
                }
            }
        }
        fn dot_scaled(self, total: Words, partial: Words, scale: Words) -> Words {
            opaque(_mm512_add_epi32(total, match VNNI {
                true => _mm512_mullo_epi32(partial, scale),
                false => _mm512_madd_epi16(partial, scale),
            }))
        }
        fn dot_pairs(self, total: Words, pairs: Words, x: [i16; 2]) -> Words {
            let x = self.splat_word(cast!(x));
            if VNNI { _mm512_dpwssd_epi32(total, pairs, x) } else { self.dot_scaled(total, pairs, x) }
        }

        // Both instructions take unsigned bytes. VNNI's has room for each to be raised by 128.
        fn dot_signed_start(self, sum: i32) -> Words {
            _mm512_set1_epi32(if VNNI { sum.wrapping_mul(-128) } else { 0 })
        }
        fn dot_signed(self, total: Words, bytes: Words, x: [i8; 4]) -> Words {
            if VNNI {
                return self.dot(total, _mm512_xor_si512(bytes, _mm512_set1_epi8(i8::MIN)), x);
            }
            let x = self.splat_word(cast!(x));
            let x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(bytes), _mm512_setzero_si512(), x);
            self.dot_scaled(total, _mm512_maddubs_epi16(_mm512_abs_epi8(bytes), x), _mm512_set1_epi16(1))
        }

        fn prefetch(self, address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_far(self, address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
