//! The table of request fields. Each one is honoured, or is refused by name, or has no bearing on the answer.
//!
//! The gateway checks every request for a VM against this table, docs/reference/fields.md is made from it, and the
//! tests compare it with the official SDKs' types and build requests from it.

mod anthropic;
mod check;
mod engine;
mod manual;
mod openai;
mod responses;
mod retrieval;

use serde::Serialize;
use serde_json::{Value, json};
use strum::VariantArray;

pub(crate) use check::check;
pub use manual::manual;

use crate::Endpoint;

/// The most choices of one request: its prompts times `n`.
pub(crate) const MAX_CHOICES: usize = 2048;
pub(crate) const MAX_INPUTS: usize = 16_384;
const MAX_MESSAGES: usize = 10_000;
const MAX_PARTS: usize = 1000;
pub(crate) const MAX_TOOLS: usize = 512;

/// Text with no limit but those on the body and the prompt.
const TEXT: Kind = Kind::Text(None);
const NAME: Kind = Kind::Text(Some(256));
const COUNT: Kind = Kind::Integer(0, i32::MAX as i64);
/// A count, or -1 for no limit.
const LIMIT: Kind = Kind::Integer(-1, i32::MAX as i64);

/// The whole table, by the routes' paths.
pub fn json() -> Value {
    let route = |&endpoint: &Endpoint| (endpoint.path(), json!(of(endpoint)));
    Endpoint::VARIANTS.iter().map(route).collect()
}

/// The fields of a request to `endpoint`.
pub(crate) fn of(endpoint: Endpoint) -> &'static Object {
    match endpoint {
        Endpoint::Chat => &openai::CHAT,
        Endpoint::Completions => &openai::COMPLETIONS,
        Endpoint::Responses => &responses::RESPONSES,
        Endpoint::Messages | Endpoint::CountTokens => &anthropic::MESSAGES,
        Endpoint::Embeddings => &retrieval::EMBEDDINGS,
        Endpoint::Rerank => &retrieval::RERANK,
        Endpoint::Completion => &engine::COMPLETION,
        Endpoint::Tokenize => &engine::TOKENIZE,
    }
}

/// The fields of a JSON object. Lists of names are separated by spaces.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Object {
    /// The values of `type` that choose this object among others. All stand for the first.
    types: &'static str,
    /// Whether this object is chosen when there is no `type`.
    is_default: bool,
    fields: &'static [Field],
    groups: &'static [Group],
    /// Whether fields that are not listed are kept. Otherwise they are dropped.
    is_open: bool,
}

/// Fields that several APIs have.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Group {
    title: &'static str,
    fields: &'static [Field],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Field {
    names: &'static str,
    is_required: bool,
    outcome: Outcome,
    /// For the manual; and for the client, if the field is refused.
    note: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Honoured(Kind),
    NoBearing,
    /// Refused, but for these values in JSON, which ask for nothing.
    Refused(&'static str),
}

/// The values that a field may have. Bounds are inclusive.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Bool,
    Integer(i64, i64),
    Number(f64, f64),
    /// Text, and its most bytes.
    Text(Option<usize>),
    Word(&'static str),
    /// A list's items, and the most of them.
    List(&'static Kind, usize),
    /// An object with names of the client's choice: its values, and the most of them.
    Map(&'static Kind, usize),
    /// An object that is passed on as it is, and its most bytes.
    Json(usize),
    Schema,
    Object(Object),
    /// One of several objects, by its `type`. Any other type is refused.
    Tagged(&'static [Object]),
    /// One of several kinds, each of another type of JSON.
    Either(&'static [Kind]),
}

const fn honoured(names: &'static str, kind: Kind) -> Field {
    Field {
        names,
        is_required: false,
        outcome: Outcome::Honoured(kind),
        note: "",
    }
}

const fn required(names: &'static str, kind: Kind) -> Field {
    Field {
        is_required: true,
        ..honoured(names, kind)
    }
}

const fn no_bearing(names: &'static str) -> Field {
    Field {
        outcome: Outcome::NoBearing,
        ..honoured(names, Kind::Bool)
    }
}

const fn refused(names: &'static str, reason: &'static str) -> Field {
    no_bearing(names).note(reason).unless("")
}

const fn fields(fields: &'static [Field]) -> Object {
    variant("", fields)
}

const fn object(list: &'static [Field]) -> Kind {
    Kind::Object(fields(list))
}

const fn variant(types: &'static str, fields: &'static [Field]) -> Object {
    Object {
        types,
        is_default: false,
        fields,
        groups: &[],
        is_open: false,
    }
}

impl Field {
    const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    const fn unless(self, values: &'static str) -> Self {
        Self {
            outcome: Outcome::Refused(values),
            ..self
        }
    }
}

impl Object {
    const fn with(self, groups: &'static [Group]) -> Self {
        Self { groups, ..self }
    }

    const fn by_default(self) -> Self {
        Self {
            is_default: true,
            ..self
        }
    }

    const fn open(self) -> Self {
        Self {
            is_open: true,
            ..self
        }
    }
}
