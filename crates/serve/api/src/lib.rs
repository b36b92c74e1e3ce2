//! What the gateway and its clients share: the reader of server-sent events, the chunks of a streamed
//! answer, and the [`Client`] that commands use.

#![forbid(unsafe_code)]

mod chunk;
mod client;
pub mod sse;

pub use chunk::{Chunk, Chunks, StreamError, Usage, error_message, messages};
pub use client::{CONTROL_SOCKET, Client, Error, encode, execute};
