//! The ABI of the pinned ggml, as Rust types.
//!
//! Nothing here links to ggml: the device loads it at run time, and the guest's driver is loaded
//! by it. A test compiles every size, offset and number here against the pinned headers.

#![forbid(unsafe_code)]

pub mod backend;
mod op;
mod tensor;
mod types;

pub use op::Op;
pub use tensor::*;
pub use types::Type;

/// The llama.cpp commit whose ABI this is.
pub const COMMIT: &str = "f5e6915c28f1";
