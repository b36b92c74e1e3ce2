//! The request of a case, from its prompts, messages and tools.

use api::ChatRequest;
use serde::de::Deserialize;
use serde_json::{Map, Value, json};

use super::field::Field;
use crate::Fault;

/// The fields that make a request. All but the two prompts are JSON, or a name for `tool_choice`.
#[derive(Debug, Default)]
pub struct RawChat {
    pub system: Option<String>,
    pub messages: Option<String>,
    pub prompt: Option<String>,
    pub tools: Option<String>,
    pub tool_choice: Option<String>,
}

impl RawChat {
    /// The request in OpenAI's strict form, which VMs and remotes alike take. `None` if it has nothing to answer.
    pub fn build(self) -> Result<Option<ChatRequest>, Fault> {
        let turn = |role, text: Option<String>| Some(json!({"role": role, "content": text?}));
        let mut messages: Vec<Value> = items(Field::Messages, self.messages.as_deref())?;
        messages.iter_mut().for_each(complete_calls);
        messages.extend(turn("user", self.prompt));
        match messages.last() {
            None => return Ok(None),
            Some(last) if last["role"] == "assistant" => return Err(Fault::AlreadyAnswered),
            Some(_) => {}
        }
        let mut fields = Map::from_iter([("messages".into(), messages.into())]);
        let tools = items(Field::Tools, self.tools.as_deref())?;
        if !tools.is_empty() {
            fields.insert("tools".into(), tools.into_iter().map(tool).collect());
        }
        if let Some(choice) = self.tool_choice {
            if !fields.contains_key("tools") {
                return Err(Fault::NoTools(Field::ToolChoice.into_str()));
            }
            fields.insert("tool_choice".into(), tool_choice(choice.trim())?);
        }
        // The system prompt comes after the check, whose messages count from the case's own first.
        let chat = ChatRequest::checked(fields).map_err(Fault::Request)?;
        Ok(Some(match self.system {
            Some(text) => chat.system(&text),
            None => chat,
        }))
    }
}

/// The items of a JSON list. One object stands for a list of one.
pub fn items<'a, T: Deserialize<'a>>(field: Field, json: Option<&'a str>) -> Result<Vec<T>, Fault> {
    match json.map(str::trim) {
        None => Ok(Vec::new()),
        Some(json) if json.starts_with('{') => Ok(vec![parse(field, json)?]),
        Some(json) => parse(field, json),
    }
}

pub fn parse<'a, T: Deserialize<'a>>(field: Field, json: &'a str) -> Result<T, Fault> {
    serde_json::from_str(json).map_err(|cause| Fault::NotJson {
        field: field.into_str(),
        text: json.into(),
        cause: cause.to_string(),
    })
}

/// Gives a message's calls their type, and arguments as text. People leave the one out and write the other as an object.
fn complete_calls(message: &mut Value) {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    for call in calls.into_iter().flatten() {
        if let Some(arguments @ Value::Object(_)) = call.pointer_mut("/function/arguments") {
            *arguments = arguments.to_string().into();
        }
        if let Value::Object(call) = call {
            call.entry("type").or_insert("function".into());
        }
    }
}

/// A tool in the form of OpenAI's chat. It may be given flat, as the responses API, Anthropic and MCP have it.
fn tool(tool: Value) -> Value {
    let Value::Object(mut tool) = tool else {
        return tool;
    };
    let kind = tool.shift_remove("type").filter(|kind| !kind.is_null());
    if tool.contains_key("name") {
        for name in ["input_schema", "inputSchema"] {
            if let Some(schema) = tool.shift_remove(name) {
                tool.insert("parameters".into(), schema);
            }
        }
        tool.retain(|name, _| ["name", "description", "parameters", "strict"].contains(&&**name));
        tool = Map::from_iter([("function".into(), tool.into())]);
    }
    tool.shift_insert(0, "type".into(), kind.unwrap_or("function".into()));
    tool.into()
}

fn tool_choice(choice: &str) -> Result<Value, Fault> {
    match choice {
        "auto" | "none" | "required" => Ok(choice.into()),
        json if json.starts_with('{') => parse(Field::ToolChoice, json),
        name => Ok(json!({"type": "function", "function": {"name": name}})),
    }
}
