//! The responses that a client may continue.

use std::fmt::Debug;

use bytes::Bytes;

/// One client's stored responses. Each is the JSON of a list of items: its input, and then its output.
pub trait History: Debug + Send + Sync {
    fn get(&self, id: &str) -> Option<Bytes>;

    /// Returns whether there was room.
    fn put(&self, id: &str, items: Bytes) -> bool;
}
