//! AVX2, with FMA and F16C. A vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use zerocopy::transmute as cast;

use super::{LANES, Simd, Vectorized};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        platform::InstructionSet::Avx2
            .is_present()
            .then_some(Self(()))
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn run(self, work: impl Vectorized) {
        work.run(self);
    }
}

type Floats = [__m256; 2];
type Words = [__m256i; 2];

/// Evaluates `body` for each register, with the named vectors standing for their halves.
macro_rules! each {
    ($($vector:ident),+ => $body:expr) => {
        [{ $(let $vector = $vector[0];)+ $body }, { $(let $vector = $vector[1];)+ $body }]
    };
}

/// Keeps the compiler from regrouping a chain of sums or hoisting its loads. Either spills registers.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nostack, preserves_flags)) };
    sum
}

/// Shuffles that copy one byte of each lane to the top of both of the lane's `i16`s.
pub(super) const BYTE_TO_TOPS: [[u32; 4]; 4] = {
    const fn order(byte: u32) -> [u32; 4] {
        let (first, next) = (0x0100_0100 * byte, 0x0400_0400);
        [first, first + next, first + 2 * next, first + 3 * next]
    }
    [order(0), order(1), order(2), order(3)]
};

/// The sums of eight vectors, in one register.
#[inline]
#[target_feature(enable = "avx2")]
fn sums(vectors: &[Floats; 8]) -> __m256 {
    let eights = |index: usize| _mm256_add_ps(vectors[index][0], vectors[index][1]);
    let fours = |index: usize| {
        let (a, b) = (eights(index), eights(index + 4));
        _mm256_add_ps(
            _mm256_blend_ps::<0xf0>(a, b),
            _mm256_permute2f128_ps::<0x21>(a, b),
        )
    };
    let twos = |index: usize| {
        let (a, b) = (fours(index), fours(index + 1));
        _mm256_add_ps(
            _mm256_shuffle_ps::<0x44>(a, b),
            _mm256_shuffle_ps::<0xee>(a, b),
        )
    };
    _mm256_hadd_ps(twos(0), twos(2))
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Words = Words;

    const TOKENS: usize = 4;

    intrinsics! {
        fn splat(self, value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load(self, values: &[f32; LANES]) -> Floats {
            [_mm256_loadu_ps(values.as_ptr()), _mm256_loadu_ps(values.as_ptr().add(8))]
        }
        fn store(self, a: Floats) -> [f32; LANES] { transmute(a) }
        fn load_halves(self, halves: &[u16; LANES]) -> Floats {
            let at = [halves.as_ptr(), halves.as_ptr().add(8)];
            each!(at => _mm256_cvtph_ps(_mm_loadu_si128(at.cast())))
        }
        fn store_halves(self, a: Floats) -> [u16; LANES] {
            transmute(each!(a => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)))
        }
        fn load_bytes(self, bytes: &[i8; LANES]) -> Floats {
            let at = [bytes.as_ptr(), bytes.as_ptr().add(8)];
            each!(at => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(at.cast()))))
        }

        fn add(self, a: Floats, b: Floats) -> Floats { each!(a, b => _mm256_add_ps(a, b)) }
        fn sub(self, a: Floats, b: Floats) -> Floats { each!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(self, a: Floats, b: Floats) -> Floats { each!(a, b => _mm256_mul_ps(a, b)) }
        fn div(self, a: Floats, b: Floats) -> Floats { each!(a, b => _mm256_div_ps(a, b)) }
        fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
            each!(a, b, c => _mm256_fmadd_ps(a, b, c))
        }
        fn min(self, a: Floats, b: Floats) -> Floats { each!(a, b => _mm256_min_ps(a, b)) }
        fn max(self, a: Floats, b: Floats) -> Floats { each!(a, b => _mm256_max_ps(a, b)) }
        fn masked(self, a: Floats, mask: Floats) -> Floats {
            let hidden = _mm256_set1_ps(f32::NEG_INFINITY);
            each!(a, mask => _mm256_blendv_ps(a, hidden, _mm256_cmp_ps::<_CMP_EQ_OQ>(mask, hidden)))
        }
        fn sums(self, vectors: [Floats; LANES]) -> Floats {
            let vectors: [[Floats; 8]; 2] = transmute(vectors);
            each!(vectors => sums(&vectors))
        }

        fn round(self, a: Floats) -> Words { each!(a => _mm256_cvtps_epi32(a)) }
        fn to_floats(self, a: Words) -> Floats { each!(a => _mm256_cvtepi32_ps(a)) }
        fn bits(self, a: Floats) -> Words { each!(a => _mm256_castps_si256(a)) }
        fn with_bits(self, a: Words) -> Floats { each!(a => _mm256_castsi256_ps(a)) }

        fn splat_word(self, value: u32) -> Words { [_mm256_set1_epi32(value.cast_signed()); 2] }
        fn load_words(self, words: &[u32; LANES]) -> Words {
            let at = [words.as_ptr(), words.as_ptr().add(8)];
            each!(at => _mm256_loadu_si256(at.cast()))
        }
        fn store_words(self, a: Words) -> [u32; LANES] { transmute(a) }
        fn store_bytes(self, a: Words) -> [i8; LANES] {
            let [low, high] = each!(a => _mm_packs_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a)));
            transmute(_mm_packs_epi16(low, high))
        }
        fn wrapping_add(self, a: Words, b: Words) -> Words { each!(a, b => _mm256_add_epi32(a, b)) }
        fn max_signed(self, a: Words, b: Words) -> Words { each!(a, b => _mm256_max_epi32(a, b)) }
        fn and(self, a: Words, b: Words) -> Words { each!(a, b => _mm256_and_si256(a, b)) }
        fn or(self, a: Words, b: Words) -> Words { each!(a, b => _mm256_or_si256(a, b)) }
        fn shift_left(self, a: Words, count: usize) -> Words {
            each!(a => _mm256_sll_epi32(a, _mm_cvtsi64_si128(cast!(count))))
        }
        fn shift_right(self, a: Words, count: usize) -> Words {
            each!(a => _mm256_srl_epi32(a, _mm_cvtsi64_si128(cast!(count))))
        }
        fn lookup(self, table: &[u8; 16], a: Words) -> Words {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            each!(a => _mm256_shuffle_epi8(table, a))
        }

        fn dot_start(self, halves: [i16; 2]) -> Words { self.splat_word(cast!(halves)) }
        fn dot(self, partial: Words, codes: Words, x: [i8; 4]) -> Words {
            let x = _mm256_set1_epi32(cast!(x));
            each!(partial, codes => opaque(_mm256_add_epi16(partial, _mm256_maddubs_epi16(codes, x))))
        }
        fn dot_total(self, partial: Words) -> Words {
            each!(partial => _mm256_madd_epi16(partial, _mm256_set1_epi16(1)))
        }
        fn dot_scale(self, scales: Words, byte: usize) -> Words {
            let order = _mm256_broadcastsi128_si256(_mm_loadu_si128(BYTE_TO_TOPS[byte].as_ptr().cast()));
            each!(scales => _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(scales, order)))
        }
        fn dot_scaled(self, total: Words, partial: Words, scale: Words) -> Words {
            each!(total, partial, scale => opaque(_mm256_add_epi32(total, _mm256_madd_epi16(partial, scale))))
        }
        fn dot_pairs(self, total: Words, pairs: Words, x: [i16; 2]) -> Words {
            self.dot_scaled(total, pairs, self.splat_word(cast!(x)))
        }

        fn dot_signed_start(self, _: i32) -> Words { self.splat_word(0) }
        fn dot_signed(self, total: Words, bytes: Words, x: [i8; 4]) -> Words {
            let x = _mm256_set1_epi32(cast!(x));
            let pairs =
                each!(bytes => _mm256_maddubs_epi16(_mm256_abs_epi8(bytes), _mm256_sign_epi8(x, bytes)));
            self.dot_scaled(total, pairs, [_mm256_set1_epi16(1); 2])
        }

        fn prefetch(self, address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_far(self, address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
