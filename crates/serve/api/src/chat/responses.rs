//! Reads a checked request of OpenAI's responses.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::message::{self, Content, ToolCall};
use super::tool::full_name;
use super::{Chat, Message, Role, Tool, ToolMode};
use crate::{History, Invalid, json};

const MAX_STORED_BYTES: usize = 64 << 20;

const LOGPROBS: &str = "message.output_text.logprobs";
const NOT_STORED: &str =
    "is not stored; a response is kept for an hour at most, in memory, for the key that made it";

#[derive(Deserialize)]
pub struct Body {
    input: Option<Value>,
    instructions: Option<String>,
    previous_response_id: Option<String>,
    #[serde(default)]
    tools: Vec<ToolItem>,
    tool_choice: Option<ToolChoice>,
    #[serde(default)]
    text: Value,
    #[serde(default)]
    reasoning: Value,
    truncation: Option<String>,
    #[serde(default)]
    include: Vec<String>,
    #[serde(flatten)]
    options: Map<String, Value>,
}

/// An item of the input. Aliases are for the output of a stored response, which has not been checked.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message {
        role: Role,
        content: Parts,
    },
    FunctionCall {
        call_id: String,
        #[serde(flatten)]
        tool: ToolName,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        #[serde(flatten)]
        tool: ToolName,
        input: String,
    },
    FunctionCallOutput {
        call_id: String,
        output: Parts,
    },
    Reasoning {
        #[serde(default)]
        content: Vec<Thought>,
        #[serde(default)]
        summary: Vec<Thought>,
    },
    AdditionalTools {
        tools: Vec<ToolItem>,
    },
}

#[derive(Deserialize)]
struct Thought {
    text: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Parts {
    Text(String),
    List(Vec<Part>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part {
    #[serde(alias = "output_text")]
    InputText {
        text: String,
    },
    Refusal {
        refusal: String,
    },
    InputImage {
        image_url: String,
    },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ToolItem {
    Function(Tool),
    Custom {
        #[serde(default)]
        format: Value,
        #[serde(flatten)]
        tool: Tool,
    },
    Namespace {
        name: String,
        description: Option<String>,
        tools: Vec<ToolItem>,
    },
    WebSearch {
        external_web_access: Option<bool>,
    },
}

#[derive(Deserialize)]
struct ToolName {
    name: String,
    namespace: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ToolChoice {
    Mode(ToolMode),
    Named(ToolName),
    Allowed {
        mode: ToolMode,
        tools: Vec<ToolName>,
    },
}

/// Returns the chat, and all the items of its input: those of the response that it continues, and its own.
pub fn read(mut body: Body, history: &dyn History) -> Result<(Chat, Vec<Value>), Invalid> {
    let mut stored = Stored { history, bytes: 0 };
    let input = items(
        body.previous_response_id.as_deref(),
        body.input,
        &mut stored,
    )?;
    let instructions = body.instructions.filter(|text| !text.is_empty());
    let mut messages =
        Vec::from_iter(instructions.map(|text| Message::with(Role::System, Content::Text(text))));
    for item in &input {
        let item = Item::deserialize(item)
            .map_err(|_| Invalid::new("input", "has an item that cannot be read"))?;
        item.add_to(&mut messages, &mut body.tools);
    }
    if messages.is_empty() {
        return Err(Invalid::new("input", "is required"));
    }
    let mut tools = Vec::new();
    for (index, item) in body.tools.into_iter().enumerate() {
        item.add_to(&mut tools)
            .map_err(|it| it.at(index).inside("tools"))?;
    }
    body.options
        .retain(|name, _| name != "store" && name != "metadata");
    if body.include.iter().any(|it| it == LOGPROBS)
        || body.options.get("top_logprobs").is_some_and(|top| top != 0)
    {
        body.options.insert("logprobs".into(), true.into());
    }
    let mut chat = Chat::new(messages, tools, body.options)?;
    chat.stored_bytes = stored.bytes;
    chat.may_truncate = body.truncation.as_deref() == Some("auto");
    if let Some(effort) = body.reasoning.get("effort") {
        chat.set("reasoning_effort", effort.clone());
    }
    match body.tool_choice {
        None => {}
        Some(ToolChoice::Mode(mode)) => chat.choose_tools(mode, None)?,
        Some(ToolChoice::Named(tool)) => chat.force_tool(tool.full())?,
        Some(ToolChoice::Allowed { mode, tools }) => {
            chat.choose_tools(
                mode,
                Some(&Vec::from_iter(tools.iter().map(ToolName::full))),
            )?;
        }
    }
    let format = &body.text["format"];
    let any_object = (format["type"] == "json_object").then(|| json!({}));
    chat.set_format("text.format", format.get("schema").cloned().or(any_object))?;
    Ok((chat, input))
}

/// Reads stored responses for one request.
struct Stored<'a> {
    history: &'a dyn History,
    /// The memory of all that has been read.
    bytes: usize,
}

impl Stored<'_> {
    /// The items under the `id` that is in the request's `field`.
    fn get(&mut self, field: &str, id: &str) -> Result<Vec<Value>, Invalid> {
        let items = self
            .history
            .get(id)
            .ok_or_else(|| Invalid::new(field, NOT_STORED))?;
        self.bytes += json::tree_bytes(items.len(), json::count_values(&items));
        if self.bytes > MAX_STORED_BYTES {
            return Err(Invalid::new(
                field,
                format!("takes the stored input past {MAX_STORED_BYTES} bytes of memory"),
            ));
        }
        serde_json::from_slice(&items).map_err(|_| Invalid::new(field, NOT_STORED))
    }
}

fn items(
    previous: Option<&str>,
    input: Option<Value>,
    stored: &mut Stored<'_>,
) -> Result<Vec<Value>, Invalid> {
    let mut items = match previous.filter(|id| !id.is_empty()) {
        Some(id) => stored.get("previous_response_id", id)?,
        None => Vec::new(),
    };
    let own = match input {
        Some(Value::Array(own)) => own,
        text => Vec::from_iter(
            text.map(|text| json!({"type": "message", "role": "user", "content": text})),
        ),
    };
    for (index, item) in own.into_iter().enumerate() {
        // Only a reference still has an id. An item of the output is stored under its own.
        items.extend(match item["id"].as_str() {
            Some(id) => stored.get(&format!("input[{index}].id"), id)?.pop(),
            None => Some(item),
        });
    }
    Ok(items)
}

impl Item {
    fn add_to(self, messages: &mut Vec<Message>, all_tools: &mut Vec<ToolItem>) {
        let mut message = Message::new(Role::Assistant, "");
        match self {
            Self::Message { role, content } => message = Message::with(role, content.into()),
            Self::FunctionCall {
                call_id,
                tool,
                arguments,
            } => {
                message
                    .tool_calls
                    .push(ToolCall::new(call_id, tool.full(), arguments));
            }
            Self::CustomToolCall {
                call_id,
                tool,
                input,
            } => {
                message.tool_calls.push(ToolCall::new(
                    call_id,
                    tool.full(),
                    json!({"input": input}).to_string(),
                ));
            }
            Self::FunctionCallOutput { call_id, output } => {
                message = Message::tool_result(call_id, output.into())
            }
            Self::Reasoning { content, summary } => {
                let thoughts = if content.is_empty() { summary } else { content };
                if thoughts.is_empty() {
                    return;
                }
                message.reasoning_content = thoughts.into_iter().map(|it| it.text).collect();
            }
            Self::AdditionalTools { tools } => return all_tools.extend(tools),
        }
        // One turn of the model's is several items.
        let joins = message.role == Role::Assistant;
        message::push(messages, message, joins);
    }
}

impl From<Parts> for Content {
    fn from(parts: Parts) -> Self {
        let content = |part| match part {
            Part::InputText { text } | Part::Refusal { refusal: text } => Self::Text(text),
            Part::InputImage { image_url } => Self::image(image_url),
        };
        match parts {
            Parts::Text(text) => Self::Text(text),
            Parts::List(parts) => parts.into_iter().map(content).collect(),
        }
    }
}

impl ToolItem {
    fn add_to(self, all: &mut Vec<Tool>) -> Result<(), Invalid> {
        match self {
            Self::Function(tool) => all.push(tool),
            Self::Custom { format, mut tool } => {
                if let (Some(syntax), Some(grammar)) =
                    (format["syntax"].as_str(), format["definition"].as_str())
                {
                    tool.description +=
                        &format!("\nThe input must match this {syntax} grammar:\n{grammar}");
                }
                let parameters = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
                all.push(Tool {
                    parameters: Some(parameters),
                    is_custom: true,
                    ..tool
                });
            }
            Self::Namespace {
                name,
                description,
                tools,
            } => {
                let first = all.len();
                tools.into_iter().try_for_each(|tool| tool.add_to(all))?;
                all[first..]
                    .iter_mut()
                    .for_each(|tool| tool.namespace = Some(name.clone()));
                if let Some((tool, description)) = all.get_mut(first).zip(description) {
                    tool.description = format!("{name}: {description}\n{}", tool.description);
                }
            }
            // Such a search looks only in a cache of pages, and we have none.
            Self::WebSearch {
                external_web_access: Some(false),
            } => {}
            Self::WebSearch { .. } => {
                return Err(Invalid::new(
                    "type",
                    "\"web_search\" is not supported: a VM has no network",
                ));
            }
        }
        Ok(())
    }
}

impl ToolName {
    fn full(&self) -> String {
        full_name(self.namespace.as_deref(), &self.name)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    /// Has a turn of a mebibyte under every id.
    #[derive(Debug)]
    struct Large;

    impl History for Large {
        fn get(&self, _: &str) -> Option<Bytes> {
            Some(
                json!([{"type": "message", "role": "user", "content": "a".repeat(1 << 20)}])
                    .to_string()
                    .into(),
            )
        }

        fn put(&self, _: &str, _: Bytes) -> bool {
            false
        }
    }

    #[test]
    fn references_are_counted_and_cannot_multiply_without_limit() {
        let refer = |times| {
            let input = vec![json!({"type": "item_reference", "id": "a"}); times];
            read(Body::deserialize(json!({"input": input})).unwrap(), &Large)
        };
        assert_eq!(refer(3).unwrap().0.stored_bytes >> 20, 3);
        assert_eq!(refer(10_000).unwrap_err().field, "input[63].id");
    }
}
