//! The places of a pass's intermediates in scratch memory.

use std::ops::Range;

use lower::Model;

use crate::arguments::{Address, MAX_DECODE_TOKENS};
use crate::tables::Shape;

const ALIGNMENT: u64 = 256;

/// The bytes of vectors after which the decode kernel is launched anew, so that memory is used again.
const ARENA_BYTES: u64 = 24 << 20;

/// Hands out consecutive ranges.
#[derive(Debug)]
pub struct Allocator(pub Address);

impl Allocator {
    pub fn take(&mut self, bytes: u64) -> Address {
        let start = self.0;
        self.0 += bytes.next_multiple_of(ALIGNMENT);
        start
    }
}

/// What a vector is for. A prompt has one place for each.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// The queries, keys and values, or the feed-forward's hidden vector.
    Wide,
    Attended,
    /// The residual after attention.
    Middle,
    /// The residual after a whole layer.
    Residual,
}

/// The places of the vectors that go from one phase to the next.
///
/// The decode kernel writes each place once in a launch, so its vectors come from an arena. Launches
/// take two arenas in turn, as each reads what the one before it has left.
#[derive(Debug)]
pub struct Vectors {
    prompt: [Address; 4],
    arenas: [Address; 2],
    arena_bytes: u64,
    layer_bytes: u64,
    next: Allocator,
}

/// The floats of the partial results of attention, for each token.
pub fn partials(model: &Model, shape: Shape) -> u64 {
    match shape.ranges {
        1 => 0,
        ranges => u64::from(ranges) * model.heads.count * (model.heads.width + 4),
    }
}

impl Vectors {
    pub fn new(model: &Model, shape: Shape, scratch: &mut Allocator) -> Self {
        let (width, hidden, attended) = (model.width(), model.hidden(), model.heads.query_width());
        let qkv = attended + 2 * model.heads.kv_width();

        // Of a prompt, the decode kernel runs at most the end of the last layer.
        let most = u64::from(MAX_DECODE_TOKENS);
        let (tokens, is_prompt) = (u64::from(shape.tokens), shape.tokens > MAX_DECODE_TOKENS);
        let (partials, layers) = match is_prompt {
            true => (0, 1),
            false => (partials(model, shape), model.layers.len() as u64),
        };
        let mut layer = Allocator(0);
        for floats in [qkv, attended, partials, width, hidden, width] {
            layer.take(4 * floats * tokens.min(most));
        }
        let per_launch = (ARENA_BYTES / layer.0).clamp(1, layers);
        let arena_bytes = per_launch * layer.0;
        let arenas =
            [true, per_launch < layers].map(|it| scratch.take(u64::from(it) * arena_bytes));
        let prompt = [qkv.max(hidden), attended, width, width];
        Self {
            prompt: prompt.map(|floats| scratch.take(4 * floats * tokens * u64::from(is_prompt))),
            arenas,
            arena_bytes,
            layer_bytes: layer.0,
            next: Allocator(arenas[0]),
        }
    }

    /// A place for `floats` of each token.
    pub fn take(&mut self, role: Role, tokens: u32, floats: u64) -> Address {
        if tokens > MAX_DECODE_TOKENS {
            return self.prompt[role as usize];
        }
        let place = self.next.take(4 * floats * u64::from(tokens));
        assert!(self.next.0 <= self.arenas[0] + self.arena_bytes);
        place
    }

    pub fn has_room_for_a_layer(&self) -> bool {
        self.next.0 + self.layer_bytes <= self.arenas[0] + self.arena_bytes
    }

    /// Ends a launch of the decode kernel, and returns the memory that it writes.
    pub fn end_launch(&mut self) -> Range<Address> {
        let used = self.arenas[0]..self.next.0;
        self.arenas.reverse();
        self.next = Allocator(self.arenas[0]);
        used
    }
}
