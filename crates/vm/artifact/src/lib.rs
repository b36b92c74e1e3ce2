//! A named VM's whole environment as an OCI artifact, in CNCF's ModelPack format. Every call blocks.
//!
//! An [`Export`] is the package to write or push. An [`Import`] checks an untrusted artifact, and makes
//! the command that creates its VM. `docs/reference/shipping.md` describes the format.

#![forbid(unsafe_code)]

mod description;
mod error;
mod export;
mod import;

pub use error::Error;
pub use export::Export;
pub use import::{Import, Imported};
