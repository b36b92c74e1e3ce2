//! The checker: turns a guest's messages into graphs that are safe to run.
//!
//! ggml's kernels trust their tensors. So the device runs only a [`Graph`], and asks ggml only
//! about a [`Topology`], and nothing but this crate can make either. Checks come in three steps:
//!
//! 1. [`Topology::check`] needs no addresses: layouts, the allow-list, and each op's operands.
//! 2. [`Graph::check`] places each tensor in a buffer, and cuts the nodes into slices.
//! 3. [`Indices::check`] reads the values that a slice's kernels will trust, before every run.
//!
//! The rules describe the CPU kernels of the pinned ggml, built with `NDEBUG`. A new pin means
//! reading those kernels again.

#![forbid(unsafe_code)]

mod extent;
mod graph;
mod index;
mod layout;
mod ops;
mod rule;
mod slice;
mod topology;
mod view;

pub use extent::{BufferInfo, Extent};
pub use graph::Graph;
pub use index::Indices;
pub use layout::Layout;
pub use ops::{MAX_SCRATCH, MAX_THREAD_SCRATCH, allows, suits_repacked};
pub use rule::{Refusal, Role, Rule};
pub use slice::Slice;
pub use topology::{Tensor, Topology};
pub use view::View;

/// Sizes and offsets have 64 bits on the wire.
pub fn to_usize(n: u64) -> usize {
    usize::try_from(n).expect("hosts have 64-bit addresses")
}
