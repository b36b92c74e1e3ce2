//! Random weights, made in their quantised form: random bits, under scales that give them a mean
//! of zero and the spread that is wanted.

use std::ops::Range;

use half::f16;
use models::gguf::TensorType;

use super::shape::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    F32,
    Q4K,
    Q5K,
    Q6K,
}

impl Encoding {
    pub fn tensor_type(self) -> TensorType {
        let id = match self {
            Self::F32 => 0,
            Self::Q4K => 12,
            Self::Q5K => 13,
            Self::Q6K => 14,
        };
        TensorType::from_id(id).expect("ggml has these types")
    }
}

/// SplitMix64. It is ours, and not a crate's, because the file must never change with an update.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64, stream: u64) -> Self {
        Self(Self(seed).next() ^ Self(stream).next())
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }
}

/// Replaces `bytes` with the bytes of some rows.
pub fn generate(tensor: &Tensor, rows: Range<u64>, random: &mut Random, bytes: &mut Vec<u8>) {
    let length = |end: u64| {
        let bytes = end.saturating_sub(rows.start) * tensor.row_bytes();
        usize::try_from(bytes).expect("a chunk is small")
    };
    bytes.resize(length(rows.end).next_multiple_of(8), 0);
    for word in bytes.as_chunks_mut().0 {
        *word = random.next().to_le_bytes();
    }
    bytes.truncate(length(rows.end));
    match tensor.encoding {
        Encoding::F32 => random_signs(bytes, tensor.spread),
        Encoding::Q4K => centre::<144>(bytes, 16.0, tensor.spread),
        Encoding::Q5K => centre::<176>(bytes, 32.0, tensor.spread),
        Encoding::Q6K => scale_q6(bytes, tensor.spread),
    }
    bytes[..length(tensor.zero_rows.min(rows.end))].fill(0);
}

/// Makes a norm's weights, with random signs. Were they all positive, tied embeddings would make each
/// token predict itself.
fn random_signs(bytes: &mut [u8], size: f32) {
    for value in bytes.as_chunks_mut().0 {
        *value = size.copysign(f32::from_le_bytes(*value)).to_le_bytes();
    }
}

/// Sets the scales of Q4_K or Q5_K blocks. There a weight is `d × scale × q − dmin × min`, with `q` one
/// of `levels`. A block begins with `d`, `dmin`, and eight scales and mins of six bits. Each min is set
/// to its scale.
fn centre<const BLOCK_BYTES: usize>(bytes: &mut [u8], levels: f32, spread: f32) {
    let scale_spread = deviation(64.0).hypot(31.5);
    let d = f16::from_f32(spread / scale_spread / deviation(levels));
    let dmin = f16::from_f32(d.to_f32() * (levels - 1.0) / 2.0);
    let ([d0, d1], [m0, m1]) = (d.to_le_bytes(), dmin.to_le_bytes());
    for block in bytes.as_chunks_mut::<BLOCK_BYTES>().0 {
        let [s0, s1, s2, s3] = [block[4], block[5], block[6], block[7]];
        // The last four bytes hold the low bits of four scales and of their mins, a nibble each.
        let [t0, t1, t2, t3] = [12, 13, 14, 15].map(|index| (block[index] & 0xf) * 0x11);
        let head = [
            d0, d1, m0, m1, s0, s1, s2, s3, s0, s1, s2, s3, t0, t1, t2, t3,
        ];
        block[..head.len()].copy_from_slice(&head);
    }
}

/// Sets the scales of Q6_K blocks. There a weight is `d × scale × q`, with a signed scale and `q`. A
/// block ends with `d`.
fn scale_q6(bytes: &mut [u8], spread: f32) {
    let d = f16::from_f32(spread / deviation(256.0) / deviation(64.0)).to_le_bytes();
    for [.., low, high] in bytes.as_chunks_mut::<210>().0 {
        [*low, *high] = d;
    }
}

/// The standard deviation of a whole number that takes `levels` neighbouring values alike.
fn deviation(levels: f32) -> f32 {
    ((levels * levels - 1.0) / 12.0).sqrt()
}
