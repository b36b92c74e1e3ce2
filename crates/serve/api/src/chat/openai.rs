//! Reads a checked request of OpenAI's chat completions.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::message::Content;
use super::{Chat, Message, Role, Tool, ToolMode};
use crate::Invalid;

#[derive(Deserialize)]
pub struct Body {
    messages: Vec<Message>,
    #[serde(default)]
    tools: Vec<Function>,
    tool_choice: Option<ToolChoice>,
    response_format: Option<ResponseFormat>,
    #[serde(flatten)]
    options: Map<String, Value>,
}

#[derive(Deserialize)]
struct Function {
    function: Tool,
    #[serde(default)]
    defer_loading: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ToolChoice {
    Mode(ToolMode),
    Named(Function),
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Deserialize)]
struct AllowedTools {
    mode: ToolMode,
    tools: Vec<Function>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonSchema {
        #[serde(default)]
        json_schema: Map<String, Value>,
        schema: Option<Value>,
    },
}

pub fn read(mut body: Body) -> Result<Chat, Invalid> {
    if body.messages.is_empty() {
        return Err(Invalid::new("messages", "must not be empty"));
    }
    for (index, message) in body.messages.iter_mut().enumerate() {
        if message.content == Content::absent() {
            if !matches!(message.role, Role::Assistant | Role::Tool) {
                return Err(Invalid::new(
                    format!("messages[{index}].content"),
                    "is required",
                ));
            }
            message.content = Content::default();
        }
        if let Some(Value::String(refusal)) = message.rest.remove("refusal") {
            message.content.append(Content::Text(refusal));
        }
        if !message.tool_calls.is_empty() && message.role != Role::Assistant {
            return Err(Invalid::new(
                format!("messages[{index}].tool_calls"),
                "is only for the assistant",
            ));
        }
    }
    let tool = |Function {
                    function,
                    defer_loading,
                }| Tool {
        is_deferred: function.is_deferred || defer_loading,
        ..function
    };
    let mut chat = Chat::new(
        body.messages,
        body.tools.into_iter().map(tool).collect(),
        body.options,
    )?;
    match body.tool_choice {
        None => {}
        Some(ToolChoice::Mode(mode)) => chat.choose_tools(mode, None)?,
        Some(ToolChoice::Named(tool)) => chat.force_tool(tool.function.name)?,
        Some(ToolChoice::Allowed {
            allowed_tools: AllowedTools { mode, tools },
        }) => {
            let names = Vec::from_iter(tools.into_iter().map(|tool| tool.function.name));
            chat.choose_tools(mode, Some(&names))?;
        }
    }
    if let Some(ResponseFormat::JsonSchema {
        mut json_schema,
        schema,
    }) = body.response_format
    {
        let any_object = chat.format.is_none().then(|| json!({}));
        chat.set_format(
            "response_format",
            json_schema.remove("schema").or(schema).or(any_object),
        )?;
    }
    Ok(chat)
}
