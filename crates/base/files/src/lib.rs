//! Locks, atomic writes, hashes, text and versioned formats. All of it blocks.

#![forbid(unsafe_code)]

mod atomic;
mod error;
mod format;
mod hash;
mod lock;
mod rewrite;
mod space;
mod text;
mod watched;

pub use atomic::{StagedFile, create_parent, create_private, rename_durably, write_atomic};
pub use error::{At, Error};
pub use format::Format;
pub use hash::{sha256, sha256_of};
pub use lock::Lock;
pub use rewrite::{read_whole, rewrite_json};
pub use space::{Freed, check_space, children, remove, size};
pub use text::{NotText, decode};
pub use watched::WatchedFile;
