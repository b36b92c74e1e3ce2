//! The calls that a case expects, from its `tool_calls`.

use std::collections::BTreeMap;
use std::sync::Arc;

use api::{ChatRequest, Schema};
use serde_json::value::RawValue;

use super::chat::{items, parse};
use super::field::Field;
use crate::call::ExpectedCall;
use crate::exact_json::ExactJson;
use crate::{Fault, MAX_CALLS};

const FIELD: Field = Field::ToolCalls;

/// Reads a tool's name, a call, or a JSON list of either. Each must be of a tool that `chat` has.
pub fn read(
    text: &str,
    chat: &ChatRequest,
    mut compile: impl FnMut(String) -> Result<Arc<Schema>, Fault>,
) -> Result<Vec<ExpectedCall>, Fault> {
    let tools = chat.body()["tools"].as_array();
    let tools = tools.ok_or(Fault::NoTools(FIELD.into_str()))?;
    let calls = match text.trim() {
        json if json.starts_with(['[', '{']) => (items(FIELD, Some(json))?.into_iter())
            .map(|raw| call(raw, &mut compile))
            .collect::<Result<_, _>>()?,
        name => vec![named(name.into())],
    };
    if calls.len() > MAX_CALLS {
        return Err(Fault::TooManyCalls);
    }
    let is_offered = |name: &str| tools.iter().any(|tool| tool["function"]["name"] == name);
    match calls.iter().find(|call| !is_offered(&call.name)) {
        Some(call) => Err(Fault::UnknownTool(call.name.clone())),
        None => Ok(calls),
    }
}

fn named(name: String) -> ExpectedCall {
    ExpectedCall {
        name,
        arguments: None,
        schema: None,
    }
}

fn call(
    raw: &RawValue,
    compile: &mut impl FnMut(String) -> Result<Arc<Schema>, Fault>,
) -> Result<ExpectedCall, Fault> {
    if let Ok(name) = serde_json::from_str(raw.get()) {
        return Ok(named(name));
    }
    let mut keys = object(raw)?;
    // OpenAI's form, as it is copied from an answer.
    if let Some(function) = keys.remove("function") {
        keys.extend(object(function)?);
    }
    let name = keys.remove("name").map(RawValue::get);
    let name = name.and_then(|json| serde_json::from_str(json).ok());
    let mut call = named(name.ok_or_else(|| Fault::NotACall(raw.get().into()))?);
    for (key, value) in keys {
        // Both may be JSON text, as OpenAI's arguments are.
        let json = serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned());
        match key.as_str() {
            "arguments" => call.arguments = Some(arguments(json)?),
            "schema" => call.schema = Some(compile(json)?),
            "id" | "call_id" | "index" | "type" => {}
            _ => return Err(Fault::CallKey(key)),
        }
    }
    Ok(call)
}

/// The keys of an object that are not null.
fn object(raw: &RawValue) -> Result<BTreeMap<String, &RawValue>, Fault> {
    let mut keys: BTreeMap<String, &RawValue> =
        serde_json::from_str(raw.get()).map_err(|_| Fault::NotACall(raw.get().into()))?;
    keys.retain(|_, value| value.get() != "null");
    Ok(keys)
}

fn arguments(json: String) -> Result<(ExactJson, String), Fault> {
    let json = if json.is_empty() { "{}".into() } else { json };
    parse::<&RawValue>(FIELD, &json)?;
    match ExactJson::parse(&json) {
        Ok(object @ ExactJson::Object(_)) => Ok((object, json)),
        _ => Err(Fault::Type {
            field: "the arguments in tool_calls",
            rule: "a JSON object",
        }),
    }
}
