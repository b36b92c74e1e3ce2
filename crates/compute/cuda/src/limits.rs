//! The decoders that the kernels can run.

use check::View;
use ggml_sys::Type;
use lower::decoder::need;
use lower::{Decoder, Mismatch};

pub const HEAD_WIDTHS: [u64; 2] = [64, 128];
/// This bounds the scratch memory for the partial results of attention.
pub const MAX_HEADS: u64 = 256;
/// What the length of a matrix's rows must be a multiple of.
pub const COLUMN_MULTIPLE: u64 = 64;

// These keep the kernels' counts within 32 bits, and their grids within CUDA's limits.
const MAX_LENGTH: u64 = 1 << 20;
const MAX_TOKENS: u64 = 1 << 15;

/// Whether the kernels read weights of that type. `kernels/formats/all.cuh` has the same list.
pub fn has_format(r#type: Type) -> bool {
    use Type::*;
    let quantized = [
        Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, IQ4_XS, MXFP4,
    ];
    quantized.contains(&r#type) || [F16, BF16, F32].contains(&r#type)
}

pub fn check_heads(count: u64, width: u64) -> Result<(), Mismatch> {
    need(
        count <= MAX_HEADS && HEAD_WIDTHS.contains(&width),
        "over 256 heads, or heads of another size than 64 or 128",
    )
}

pub fn check(decoder: &Decoder) -> Result<(), Mismatch> {
    let batch = &decoder.batch;
    let matrices = || {
        decoder
            .linears()
            .map(|it| &it.weights)
            .chain([&decoder.embeddings])
    };
    let rests = || decoder.layers.iter().filter_map(|it| it.rest.as_ref());
    check_heads(batch.heads, batch.head_width)?;
    need(
        matrices().all(|it| has_format(it.layout.r#type)),
        "weights of a type that has no kernel",
    )?;
    need(
        rests().all(|it| it.gate.weights.layout.r#type == it.up.weights.layout.r#type),
        "gate and up weights of different types",
    )?;
    need(
        matrices().all(|it| it.layout.ne[0].is_multiple_of(COLUMN_MULTIPLE)),
        "rows whose length is not a multiple of 64",
    )?;
    need(
        batch.tokens() <= MAX_TOKENS
            && matrices().all(|it| it.layout.ne.iter().all(|&n| n <= MAX_LENGTH)),
        "over 32,768 tokens, or a matrix with over 1,048,576 rows or columns",
    )?;
    let caches = decoder.layers.iter().flat_map(|it| &it.cache);
    let norms = (decoder.layers.iter().map(|it| &it.norm))
        .chain(rests().map(|it| &it.norm))
        .chain(decoder.outputs.iter().map(|it| &it.norm));
    let is_aligned = |view: &View| view.extent.offset.is_multiple_of(16);
    need(
        matrices()
            .chain(caches)
            .chain(norms.map(|it| &it.gains))
            .all(is_aligned),
        "weights or a cache that are not aligned to 16 bytes",
    )
}
