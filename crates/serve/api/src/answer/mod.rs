//! Writes an answer in the client's API, from llama-server's events.

mod choices;
mod message;
mod native;
mod response;

use std::fmt::Debug;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde_json::Value;

pub(crate) use choices::ChoicesWriter;
pub(crate) use message::MessageWriter;
pub(crate) use native::NativeWriter;
pub(crate) use response::ResponseWriter;

use crate::{Event, Tokens};

/// One answer. If it is streamed, each method appends whole events to `out`. If not, only
/// [`finish`](Self::finish) writes.
pub trait Writer: Debug + Send {
    /// Takes the next event of a choice. Choices come one after another, from 0.
    fn write(&mut self, choice: usize, event: Event, out: &mut Vec<u8>);

    fn finish(&mut self, tokens: Tokens, out: &mut Vec<u8>);

    /// The last events of a stream that has failed with `error`, unless they are the same for any stream.
    fn fail(&mut self, _error: &Value) -> Option<Vec<u8>> {
        None
    }
}

/// A new id that begins with `prefix`.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..1 << 96))
}

fn unix_time() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
}

pub(crate) fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("its keys are strings");
}

fn write_data(out: &mut Vec<u8>, data: &impl Serialize) {
    out.extend(b"data: ");
    write_json(out, data);
    out.extend(b"\n\n");
}

/// Writes an event that is named after its data's `type`.
fn write_named(out: &mut Vec<u8>, data: &Value) {
    out.extend(format!("event: {}\n", data["type"].as_str().unwrap_or_default()).bytes());
    write_data(out, data);
}
