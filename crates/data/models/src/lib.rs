//! Models: reading GGUF files, fetching and converting them, and storing them. Every call blocks.
//!
//! Model files and the hub's responses are untrusted. Only safe Rust parses them here, and the one
//! step that needs the engine's C code, quantising, is left to the caller, who can jail it.

#![forbid(unsafe_code)]

pub mod companion;
mod convert;
mod error;
pub mod gguf;
mod hub;
mod model;
pub mod modelpack;
mod store;
mod task;
mod tokenizer;

pub use convert::Error as ConvertError;
pub use error::Error;
pub use hub::{Error as HubError, Hub};
pub use model::{Model, Origin, Projector};
pub use store::{
    BlobKind, Imported, Preview, Quantize, Received, Removal, Store, name_of_artifact,
};
pub use task::Task;
pub use tokenizer::{Tokenizer, TooLong};
