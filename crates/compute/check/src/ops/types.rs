//! Which types have the functions that kernels call through ggml's tables. The rest have null.
//!
//! Types are listed one by one, so that a new one is refused until someone has looked at it.

use ggml_sys::Type::{self, *};

pub const FLOATS: &[Type] = &[F32, F16, BF16];

/// Blocks that can be made from floats and turned back.
pub fn is_writable_block(r#type: Type) -> bool {
    matches!(
        r#type,
        Q1_0 | Q2_0
            | Q4_0
            | Q4_1
            | Q5_0
            | Q5_1
            | Q8_0
            | Q2_K
            | Q3_K
            | Q4_K
            | Q5_K
            | Q6_K
            | IQ4_NL
            | IQ4_XS
            | TQ1_0
            | TQ2_0
            | MXFP4
            | NVFP4
    )
}

/// Blocks that can be turned into floats.
pub fn is_readable_block(r#type: Type) -> bool {
    is_writable_block(r#type)
        || matches!(
            r#type,
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S
        )
}

/// [`FLOATS`], and the 8-bit kind that serves only for storage.
pub fn is_float(r#type: Type) -> bool {
    matches!(r#type, F32 | F16 | BF16 | F8_E4M3)
}

/// Rows that can be turned into floats, and multiplied by them.
pub fn is_readable(r#type: Type) -> bool {
    is_float(r#type) || is_readable_block(r#type)
}

/// Rows that can be made from floats.
pub fn is_writable(r#type: Type) -> bool {
    is_float(r#type) || is_writable_block(r#type)
}
