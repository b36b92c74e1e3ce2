//! The kernels' arguments, as `kernels/arguments.cuh` declares and explains them.
//!
//! The kernels trust these. Each address is of a checked weight or KV cache, or of our own memory, and has as
//! many elements as the counts beside it say.

use lower::model::{Heads, Weight};
use zerocopy::{Immutable, IntoBytes};

/// An address on the GPU, or 0 for none.
pub type Address = u64;

pub const MAX_DECODE_TOKENS: u32 = 16;
/// The columns of a product's input that share a scale.
pub const BLOCK_COLUMNS: u32 = 256;
/// The queries of one block of attention, and the keys that it takes at once.
pub const GROUP_TOKENS: u32 = 64;
pub const SPAN: u32 = 64;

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
        pub query_gains: Address,
        pub key_gains: Address,
        pub table: u64,
        pub epsilon: f32,
        pub scale: f32,
    }

    pub struct Token {
        pub cache: Address,
        pub pitch: u64,
        pub rows: Address,
        pub consecutive: u32,
        pub first_row: u32,
        pub keys: u32,
        pub row: u32,
        pub word: u32,
        pub position: i32,
    }

    pub struct Batch {
        pub tokens: Address,
        pub rotations: Address,
        pub count: u32,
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
        pub embedded: Address,
        pub width: u64,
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

    pub struct Group {
        pub first: u32,
        pub last: u32,
    }

    pub struct PromptAttention {
        pub batch: Batch,
        pub attention: Attention,
        pub groups: Address,
        pub queries: Address,
    }
}

/// The address of each of a model's files.
#[derive(Clone, Copy, Debug)]
pub struct Files<'a>(pub &'a [Address]);

impl Files<'_> {
    pub fn address(self, weight: impl Into<Option<Weight>>) -> Address {
        weight.into().map_or(0, |it| self.0[it.file] + it.offset)
    }
}

impl Rope {
    pub fn new(heads: &Heads, files: Files) -> Self {
        let rope = heads.rotation;
        Self {
            divisors: files.address(heads.divisors),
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
