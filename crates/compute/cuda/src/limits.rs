//! The decoders that the kernels can run.

use ggml_sys::Type;
use lower::model::{Heads, Mismatch, Model, need};

pub const HEAD_WIDTHS: [u64; 2] = [64, 128];
/// This bounds the scratch memory for the partial results of attention.
pub const MAX_HEADS: u64 = 256;
/// What the length of a matrix's rows must be a multiple of.
pub const COLUMN_MULTIPLE: u64 = 64;

/// Whether the kernels read weights of that type. `kernels/formats/all.cuh` has the same list.
pub fn has_format(r#type: Type) -> bool {
    use Type::*;
    let quantized = [
        Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, IQ4_XS, MXFP4,
    ];
    quantized.contains(&r#type) || [F16, BF16, F32].contains(&r#type)
}

pub fn check_heads(heads: &Heads) -> Result<(), Mismatch> {
    need(
        heads.count <= MAX_HEADS && HEAD_WIDTHS.contains(&heads.width),
        "over 256 heads, or heads of another size than 64 or 128",
    )
}

/// Checks what the kernels need beyond [`Model::check`], which keeps their counts within 32 bits.
pub fn check(model: &Model) -> Result<(), Mismatch> {
    check_heads(&model.heads)?;
    need(
        model
            .matrices()
            .all(|it| Type::from_raw(it.r#type).is_some_and(has_format)),
        "weights of a type that has no kernel",
    )?;
    need(
        model
            .rests()
            .all(|it| it.gate.weights.r#type == it.up.weights.r#type),
        "gate and up weights of different types",
    )?;
    need(
        model
            .matrices()
            .all(|it| it.columns.is_multiple_of(COLUMN_MULTIPLE)),
        "rows whose length is not a multiple of 64",
    )?;
    need(
        model
            .matrices()
            .chain(model.vectors())
            .all(|it| it.offset.is_multiple_of(16)),
        "weights that are not aligned to 16 bytes",
    )
}
