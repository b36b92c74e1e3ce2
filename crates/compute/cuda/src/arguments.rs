//! The kernels' arguments, as `kernels/arguments.cuh` declares and explains them.
//!
//! The kernels trust these. Each address is of a checked view or of our own scratch memory, and has as
//! many elements as the counts beside it say.

use zerocopy::{Immutable, IntoBytes};

/// An address on the GPU, or 0 for none.
pub type Address = u64;

pub const MAX_DECODE_TOKENS: u32 = 16;
/// The columns of a product's input that share a scale.
pub const BLOCK_COLUMNS: u32 = 256;
/// The bytes of a `Token`.
pub const TOKEN_BYTES: u64 = 20;

macro_rules! arguments {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
        #[repr(C)]
        $item
    )*};
}

arguments! {
    pub struct Matrix {
        pub data: Address,
        pub bias: Address,
        pub row_bytes: u64,
        pub r#type: u32,
        pub rows: u32,
        pub block_bytes: u32,
        pub first_output: u32,
    }

    pub struct Product {
        pub input: Address,
        pub gains: Address,
        pub addend: Address,
        pub output: Address,
        pub picks: Address,
        pub tokens: u32,
        pub columns: u32,
        pub outputs: u32,
        pub strips: u32,
        pub is_gated: u32,
        pub epsilon: f32,
        pub matrices: [Matrix; 3],
    }

    pub struct Attention {
        pub input: Address,
        pub output: Address,
        pub partials: Address,
        pub keys: Address,
        pub values: Address,
        pub query_gains: Address,
        pub key_gains: Address,
        pub epsilon: f32,
        pub scale: f32,
    }

    pub struct Batch {
        pub tokens: Address,
        pub rotations: Address,
        pub rows: Address,
        pub mask: Address,
        pub count: u32,
        pub per_sequence: u32,
        pub keys: u32,
        pub ranges: u32,
        pub heads: u32,
        pub kv_heads: u32,
        pub head_width: u32,
        pub is_interleaved: u32,
    }

    pub struct Rope {
        pub divisors: Address,
        pub ratio: f32,
        pub stretch: f32,
        pub extrapolation: f32,
        pub ramp: [f32; 2],
        pub magnitude: f32,
    }

    pub struct Shift {
        pub rope: Rope,
        pub keys: Address,
        pub positions: Address,
        pub heads: u64,
        pub head_width: u32,
        pub is_interleaved: u32,
    }

    pub struct Prepare {
        pub batch: Batch,
        pub embeddings: Matrix,
        pub rope: Rope,
        pub words: Address,
        pub positions: Address,
        pub rows: Address,
        pub cells: Address,
        pub picks: Address,
        pub picks_copy: Address,
        pub embedded: Address,
        pub width: u32,
        pub pick_count: u32,
        pub first_row: u32,
        pub sequence_rows: u32,
    }

    pub struct Phase {
        pub product: Product,
        pub attention: Attention,
    }

    pub struct Decode {
        pub batch: Batch,
        pub phases: Address,
        pub phase_count: u32,
        pub shared_bytes: u32,
        pub prefetch_pace: u32,
        pub prefetch_kib: u32,
    }

    pub struct PromptProduct {
        pub product: Product,
        pub halves: Address,
        pub scales: Address,
        pub norms: Address,
        pub pitch: u64,
    }

    pub struct PromptAttention {
        pub batch: Batch,
        pub attention: Attention,
        pub queries: Address,
    }
}

impl Rope {
    /// `addresses` has each tensor of the graph.
    pub fn new(rope: &lower::Rope, addresses: &[Address]) -> Self {
        Self {
            divisors: rope.divisors.map_or(0, |it| addresses[it.tensor]),
            ratio: rope.ratio,
            stretch: rope.stretch,
            extrapolation: rope.extrapolation,
            ramp: rope.ramp,
            magnitude: rope.magnitude,
        }
    }
}

/// A count that [the limits](crate::limits) have bounded.
pub fn narrow(count: u64) -> u32 {
    count.try_into().expect("the limits keep counts small")
}

/// The ranges that `keys` are cut into, as `range_start` in `kernels/attention.cuh` cuts them.
pub fn count_ranges(keys: u32) -> u32 {
    let start = |range: u32| match range {
        ..16 => 256 * range,
        _ => (8 + range % 8) << (range / 8 + 7),
    };
    (1..)
        .find(|&range| start(range) >= keys)
        .expect("the starts grow")
}
