//! Locks, atomic writes, hashes and downloads that survive being interrupted. All of it blocks.

#![forbid(unsafe_code)]

mod atomic;
mod download;
mod error;
mod hash;
mod http;
mod lock;
mod space;

pub use atomic::{rename_durably, write_atomic};
pub use download::{Document, Download, Head};
pub use error::{At, Error};
pub use hash::sha256;
pub use lock::Lock;
pub use space::{Freed, check_room, children, remove, size};
