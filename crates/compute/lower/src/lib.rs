//! Lowers a checked graph to a [`Plan`]: a list of fused steps, with their preemption points.
//!
//! A plan names no hardware. A compiler says which [`Kernel`]s it has, and every other node is left
//! to ggml. A graph that is a whole [`Decoder`] can become a [`Model`] and steps instead, for the executor.
//!
//! Three things are kept apart. The matchers find patterns, and decide only what is computed.
//! [`Kernel::is_sound`] then decides whether a match is safe to run, from its views alone. The
//! guest's use counts say which intermediates need not be stored, so a guest that lies about them
//! spoils nothing but its own results.

#![forbid(unsafe_code)]

mod attention;
pub mod decoder;
mod kernel;
pub mod model;
mod nodes;
pub mod pass;
mod plan;
mod project;
mod rope;
mod rows;
mod shift;
pub mod step;
mod traffic;

pub use attention::Attention;
pub use decoder::Decoder;
pub use kernel::Kernel;
pub use model::{CheckedModel, Mismatch, Model};
pub use plan::{Action, Plan, Section, Segment, Step};
pub use project::{Product, Projection};
pub use rope::{Rope, Rotation};
pub use rows::{Output, Pipeline, RowOp, Rows};
pub use shift::Shift;
pub use step::{CheckedStep, Piece};
