//! The APIs that the gateway serves, for both of their ends. Nothing here waits for a VM.
//!
//! For the gateway, a body is checked against the table in [`fields`] and becomes a [`Request`]. That makes
//! the requests for llama-server, whose [`Event`]s a [`Writer`] turns into the client's API. All three
//! chat APIs are one [`Chat`] in between.
//!
//! Commands send a [`ChatRequest`] through a [`Client`], and read [`Chunks`].

#![forbid(unsafe_code)]

mod answer;
mod batch;
mod chat;
mod chat_request;
mod chunk;
mod client;
mod completions;
mod endpoint;
mod event;
pub mod fields;
mod grammar;
mod history;
mod invalid;
pub mod json;
mod options;
mod request;
mod schema;
pub mod sse;
mod vocabulary;

pub use answer::{Writer, new_id};
pub use batch::{Batch, Tokenizing, tokenize};
pub use chat::{Chat, Message, Passes, Role, Template};
pub use chat_request::ChatRequest;
pub use chunk::{CallPart, Chunk, Chunks, StreamError, Usage, error_message};
pub use client::{CONTROL_SOCKET, Client, Error, encode, execute};
pub use completions::Completions;
pub use endpoint::{Dialect, Endpoint};
pub use event::{Event, Tokens};
pub use history::History;
pub use invalid::Invalid;
pub use options::Options;
pub use request::Request;
pub use schema::{Misfit, Schema};
pub use vocabulary::Vocabulary;

/// The header with a request's id.
pub const REQUEST_ID: &str = "x-request-id";
