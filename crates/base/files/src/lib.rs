//! Locks, atomic writes, hashes, text and versioned formats. All of it blocks.

#![forbid(unsafe_code)]

mod atomic;
mod error;
mod format;
mod hash;
mod lock;
mod space;
mod text;

pub use atomic::{create_parent, create_private, rename_durably, write_atomic};
pub use error::{At, Error};
pub use format::Format;
pub use hash::sha256;
pub use lock::Lock;
pub use space::{Freed, check_space, children, remove, size};
pub use text::{NotText, decode};
