//! Which types have the functions that kernels call through ggml's tables. The rest have null.
//!
//! Types are listed one by one, so that a new type is refused until someone has looked at it.

use ggml_sys::Type::{self, *};

pub const FLOATS: &[Type] = &[F32, F16, BF16];

/// Whether ggml can convert floats to this block type and back.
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

/// Whether ggml can convert this block type to floats.
pub fn is_readable_block(r#type: Type) -> bool {
    is_writable_block(r#type)
        || matches!(
            r#type,
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S
        )
}

/// Whether the type is in [`FLOATS`], or is the 8-bit float that serves only for storage.
pub fn is_float(r#type: Type) -> bool {
    matches!(r#type, F32 | F16 | BF16 | F8_E4M3)
}

/// Whether ggml can convert rows of this type to floats, and multiply them by floats.
pub fn is_readable(r#type: Type) -> bool {
    is_float(r#type) || is_readable_block(r#type)
}

/// Whether ggml can convert floats to rows of this type.
pub fn is_writable(r#type: Type) -> bool {
    is_float(r#type) || is_writable_block(r#type)
}
