//! NEON, with the dot product extension. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use zerocopy::transmute as cast;

use super::{LANES, Simd, Vectorized};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        platform::InstructionSet::Neon
            .is_present()
            .then_some(Self(()))
    }

    #[target_feature(enable = "dotprod")]
    pub fn run(self, work: impl Vectorized) {
        work.run(self);
    }
}

type Floats = [float32x4_t; 4];
type Words = [int32x4_t; 4];

/// Evaluates `body` for each register, with the named vectors standing for their quarters.
macro_rules! each {
    ($($vector:ident),+ => $body:expr) => {[
        { $(let $vector = $vector[0];)+ $body },
        { $(let $vector = $vector[1];)+ $body },
        { $(let $vector = $vector[2];)+ $body },
        { $(let $vector = $vector[3];)+ $body },
    ]};
}

/// An instruction for which stable Rust has no intrinsic.
macro_rules! instruction {
    ($text:literal, $($operands:tt)*) => {
        asm!($text, $($operands)*, options(pure, nomem, nostack, preserves_flags))
    };
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        instruction!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b)
    };
    sum
}

impl Simd for Neon {
    type Floats = Floats;
    type Words = Words;

    const TOKENS: usize = 4;

    intrinsics! {
        fn splat(self, value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn load(self, values: &[f32; LANES]) -> Floats { transmute(*values) }
        fn store(self, a: Floats) -> [f32; LANES] { transmute(a) }
        fn load_halves(self, halves: &[u16; LANES]) -> Floats {
            let halves: [uint16x4_t; 4] = transmute(*halves);
            each!(halves => {
                let floats;
                instruction!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves);
                floats
            })
        }
        fn store_halves(self, a: Floats) -> [u16; LANES] {
            transmute(each!(a => {
                let halves: uint16x4_t;
                instruction!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) halves, in(vreg) a);
                halves
            }))
        }
        fn load_bytes(self, bytes: &[i8; LANES]) -> Floats {
            let bytes = vld1q_s8(bytes.as_ptr());
            let shorts: [int16x4_t; 4] = transmute([vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)]);
            each!(shorts => vcvtq_f32_s32(vmovl_s16(shorts)))
        }

        fn add(self, a: Floats, b: Floats) -> Floats { each!(a, b => vaddq_f32(a, b)) }
        fn sub(self, a: Floats, b: Floats) -> Floats { each!(a, b => vsubq_f32(a, b)) }
        fn mul(self, a: Floats, b: Floats) -> Floats { each!(a, b => vmulq_f32(a, b)) }
        fn div(self, a: Floats, b: Floats) -> Floats { each!(a, b => vdivq_f32(a, b)) }
        fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats { each!(a, b, c => vfmaq_f32(c, a, b)) }
        fn min(self, a: Floats, b: Floats) -> Floats { each!(a, b => vbslq_f32(vcltq_f32(a, b), a, b)) }
        fn max(self, a: Floats, b: Floats) -> Floats { each!(a, b => vbslq_f32(vcgtq_f32(a, b), a, b)) }
        fn masked(self, a: Floats, mask: Floats) -> Floats {
            let hidden = vdupq_n_f32(f32::NEG_INFINITY);
            each!(a, mask => vbslq_f32(vceqq_f32(mask, hidden), hidden, a))
        }
        fn sums(self, vectors: [Floats; LANES]) -> Floats {
            let quarters: [[Floats; 4]; 4] = transmute(vectors);
            each!(quarters => {
                let [a, b, c, d] = each!(quarters => {
                    let fours = vaddq_f32(vaddq_f32(quarters[0], quarters[2]), vaddq_f32(quarters[1], quarters[3]));
                    vadd_f32(vget_low_f32(fours), vget_high_f32(fours))
                });
                vpaddq_f32(vcombine_f32(a, b), vcombine_f32(c, d))
            })
        }

        fn round(self, a: Floats) -> Words { each!(a => vcvtnq_s32_f32(a)) }
        fn to_floats(self, a: Words) -> Floats { each!(a => vcvtq_f32_s32(a)) }
        fn bits(self, a: Floats) -> Words { transmute(a) }
        fn with_bits(self, a: Words) -> Floats { transmute(a) }

        fn splat_word(self, value: u32) -> Words { [vdupq_n_s32(value.cast_signed()); 4] }
        fn load_words(self, words: &[u32; LANES]) -> Words { transmute(*words) }
        fn store_words(self, a: Words) -> [u32; LANES] { transmute(a) }
        fn store_bytes(self, a: Words) -> [i8; LANES] {
            let shorts: [int16x8_t; 2] = transmute(each!(a => vmovn_s32(a)));
            transmute([vmovn_s16(shorts[0]), vmovn_s16(shorts[1])])
        }
        fn wrapping_add(self, a: Words, b: Words) -> Words { each!(a, b => vaddq_s32(a, b)) }
        fn max_signed(self, a: Words, b: Words) -> Words { each!(a, b => vmaxq_s32(a, b)) }
        fn and(self, a: Words, b: Words) -> Words { each!(a, b => vandq_s32(a, b)) }
        fn or(self, a: Words, b: Words) -> Words { each!(a, b => vorrq_s32(a, b)) }
        fn shift_left(self, a: Words, count: usize) -> Words {
            each!(a => vshlq_s32(a, vdupq_n_s32(i32::try_from(count).unwrap_or(0))))
        }
        fn shift_right(self, a: Words, count: usize) -> Words {
            let left = vdupq_n_s32(-i32::try_from(count).unwrap_or(0));
            each!(a => vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), left)))
        }
        fn lookup(self, table: &[u8; 16], a: Words) -> Words {
            let table = vld1q_u8(table.as_ptr());
            each!(a => vreinterpretq_s32_u8(vqtbl1q_u8(table, vreinterpretq_u8_s32(a))))
        }

        fn dot_start(self, halves: [i16; 2]) -> Words {
            [vdupq_n_s32(i32::from(halves[0]) + i32::from(halves[1])); 4]
        }
        fn dot(self, partial: Words, codes: Words, x: [i8; 4]) -> Words {
            each!(partial, codes => sdot(partial, codes, vdupq_n_s32(cast!(x))))
        }
        fn dot_total(self, partial: Words) -> Words { partial }
        fn dot_scale(self, scales: Words, byte: usize) -> Words {
            let tops = self.shift_left(scales, 24 - 8 * byte);
            each!(tops => vshrq_n_s32::<24>(tops))
        }
        fn dot_scaled(self, total: Words, partial: Words, scale: Words) -> Words {
            each!(total, partial, scale => vmlaq_s32(total, partial, scale))
        }
        fn dot_pairs(self, total: Words, pairs: Words, x: [i16; 2]) -> Words {
            each!(total, pairs => {
                let total = vmlal_n_s16(total, vmovn_s32(pairs), x[0]);
                vmlal_n_s16(total, vshrn_n_s32::<16>(pairs), x[1])
            })
        }

        fn dot_signed_start(self, _: i32) -> Words { self.splat_word(0) }
        fn dot_signed(self, total: Words, bytes: Words, x: [i8; 4]) -> Words { self.dot(total, bytes, x) }

        fn prefetch_far(self, address: *const u8) {
            asm!("prfm pldl2keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
        fn prefetch(self, address: *const u8) {
            asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }
}
