//! Requests with many inputs, which go to a VM a few at a time.

mod embeddings;
mod rerank;
mod tokenizing;

use std::fmt::Debug;
use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value};

pub(crate) use embeddings::Embeddings;
pub(crate) use rerank::Rerank;

pub use tokenizing::{Tokenizing, tokenize};

use crate::{Invalid, Vocabulary};

pub trait Batch: Debug + Send + Sync {
    /// The request's field that has the inputs.
    fn field(&self) -> &'static str;

    /// For each input, the bytes of the text that is computed for it. A token counts as one.
    fn sizes(&self) -> Vec<usize>;

    /// Whether an input has token ids, which must be [checked](Self::check_tokens).
    fn has_tokens(&self) -> bool {
        false
    }

    fn check_tokens(&self, _: &Vocabulary) -> Result<(), Invalid> {
        Ok(())
    }

    /// Whether the request lets a long input be cut.
    fn may_truncate(&self) -> bool;

    /// Agrees, if it can, to have its bodies go through [`Tokenizing`], and to take embeddings as the answers.
    fn use_token_ids(&mut self) -> bool {
        true
    }

    /// The body for llama-server that has these inputs.
    fn body(&self, inputs: Range<usize>) -> Value;

    /// Takes llama-server's answer for the next `count` inputs. `None` if it makes no sense.
    fn accept(&mut self, answer: Value, count: usize) -> Option<()>;

    /// The memory that the whole answer will take. It is known once a piece has been accepted.
    fn answer_bytes(&self) -> Result<usize, Invalid>;

    /// Cuts an input of `tokens` tokens to about `room`. False if the request does not allow that, or
    /// nothing is left to cut.
    fn truncate(&mut self, input: usize, tokens: usize, room: usize) -> bool;

    /// The JSON of the answer.
    fn finish(&mut self, tokens: u64) -> Vec<u8>;
}

fn may_truncate(body: &Map<String, Value>) -> bool {
    let given = body.get("truncate").or(body.get("truncation"));
    given.is_some_and(|it| it == true || it == "END")
}

/// An item of llama-server's embeddings, which was asked for in base64.
fn numbers(item: &Value) -> Option<Vec<f32>> {
    let bytes = BASE64_STANDARD.decode(item["embedding"].as_str()?).ok()?;
    let numbers = bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it));
    Some(numbers.collect())
}

/// The bytes of the strings in `input`, and one for each number.
fn size(input: &Value) -> usize {
    match input {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(fields) => fields.values().map(size).sum(),
        _ => 1,
    }
}

/// Takes the share off the end of `input` that `tokens` have over `room`. The two are of `total` bytes, which
/// may include another text.
fn cut(input: &mut Value, total: usize, tokens: usize, room: usize) -> bool {
    let excess = (total * tokens.saturating_sub(room))
        .div_ceil(tokens.max(1))
        .max(1);
    match input {
        Value::String(text) if !text.is_empty() => {
            // A long query beside it is cut in its turn.
            let mut end = text
                .len()
                .saturating_sub(excess)
                .max(text.len() * room / tokens.max(room + 1));
            while !text.is_char_boundary(end) {
                end -= 1;
            }
            text.truncate(end);
            true
        }
        // The last token may be a special one.
        Value::Array(items) if items.len() > excess + 1 => {
            items.drain(items.len() - 1 - excess..items.len() - 1);
            true
        }
        Value::Object(fields) => fields
            .get_mut("text")
            .is_some_and(|text| cut(text, total, tokens, room)),
        _ => false,
    }
}
