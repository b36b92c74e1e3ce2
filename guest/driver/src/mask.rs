//! Shortens the filling of an encoder's attention mask.
//!
//! llama.cpp converts a zero to F16 for each pair of a text's tokens. That takes several operations on
//! floats, which an emulator does in software.

use crate::sampler::call;

/// `ggml_fp32_to_fp16`.
#[unsafe(no_mangle)]
extern "C" fn ggml_fp32_to_fp16(value: f32) -> u16 {
    if value.to_bits() == 0 {
        0
    } else {
        convert(value)
    }
}

/// Apart, so that the compiler saves no registers for a zero.
#[inline(never)]
fn convert(value: f32) -> u16 {
    // SAFETY: that is the function's type.
    unsafe { call!(c"ggml_fp32_to_fp16" as fn(f32) -> u16, value) }
}
