//! A turn of a conversation, in the shape that OpenAI's chat and llama-server give it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub(super) fn is_system(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub(super) role: Role,
    #[serde(default = "Content::absent")]
    pub(super) content: Content,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) reasoning_content: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) tool_calls: Vec<ToolCall>,
    /// Other fields for the chat template, such as `name` and `tool_call_id`.
    #[serde(flatten)]
    pub(super) rest: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Part {
    #[serde(alias = "refusal")]
    Text {
        #[serde(alias = "refusal")]
        text: String,
    },
    ImageUrl {
        image_url: Medium,
    },
    InputAudio {
        input_audio: Medium,
    },
    InputVideo {
        #[serde(alias = "video_url")]
        input_video: Medium,
    },
    ToolReference {
        name: String,
    },
}

/// An image, a sound or a video, in base64 or as a `data:` URL.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Value")]
pub(super) struct Medium {
    url: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "function")]
pub(super) struct ToolCall {
    #[serde(default)]
    id: String,
    function: FunctionCall,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Map<String, Value>")]
struct FunctionCall {
    name: String,
    arguments: String,
}

impl Message {
    pub fn new(role: Role, text: &str) -> Self {
        Self::with(role, Content::Text(text.into()))
    }

    pub(super) fn with(role: Role, content: Content) -> Self {
        Self {
            role,
            content,
            reasoning_content: String::new(),
            tool_calls: Vec::new(),
            rest: Map::new(),
        }
    }

    pub(super) fn tool_result(call_id: String, content: Content) -> Self {
        let mut message = Self::with(Role::Tool, content);
        message.rest.insert("tool_call_id".into(), call_id.into());
        message
    }

    /// Replaces each id of a call with nine digits that follow from it, unless it is nine letters and digits.
    pub(super) fn shorten_call_ids(&mut self) {
        let result = self.rest.get_mut("tool_call_id").and_then(|id| match id {
            Value::String(id) => Some(id),
            _ => None,
        });
        for id in self
            .tool_calls
            .iter_mut()
            .map(|call| &mut call.id)
            .chain(result)
        {
            if id.len() != 9 || !id.bytes().all(|it| it.is_ascii_alphanumeric()) {
                *id = format!("{:09x}", crc32fast::hash(id.as_bytes()));
            }
        }
    }

    /// Makes one turn of this and the `next`.
    pub(super) fn merge(&mut self, next: Self) {
        self.content.append(next.content);
        self.reasoning_content += &next.reasoning_content;
        self.tool_calls.extend(next.tool_calls);
    }
}

/// Adds `message`, as a part of the last turn if it `joins` that and has its role.
pub(super) fn push(messages: &mut Vec<Message>, message: Message, joins: bool) {
    match messages.last_mut() {
        Some(last) if joins && last.role == message.role && last.role != Role::Tool => {
            last.merge(message)
        }
        _ => messages.push(message),
    }
}

impl Content {
    /// What a message without content is read as. It differs from empty text.
    pub fn absent() -> Self {
        Self::Parts(Vec::new())
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::Parts(parts) => parts.is_empty(),
        }
    }

    pub fn append(&mut self, next: Self) {
        *self = match (std::mem::take(self), next) {
            (empty, other) | (other, empty) if empty.is_empty() => other,
            (Self::Text(text), Self::Text(next)) => Self::Text(text + "\n\n" + &next),
            (first, next) => {
                let mut parts = first.into_parts();
                parts.extend(next.into_parts());
                Self::Parts(parts)
            }
        };
    }

    fn into_parts(self) -> Vec<Part> {
        match self {
            Self::Text(text) => vec![Part::Text { text }],
            Self::Parts(parts) => parts,
        }
    }

    pub fn image(url: String) -> Self {
        Self::Parts(vec![Part::ImageUrl {
            image_url: Medium { url },
        }])
    }
}

impl Default for Content {
    fn default() -> Self {
        Self::Text(String::new())
    }
}

impl FromIterator<Self> for Content {
    fn from_iter<I: IntoIterator<Item = Self>>(pieces: I) -> Self {
        let mut whole = Self::default();
        pieces.into_iter().for_each(|piece| whole.append(piece));
        whole
    }
}

impl From<Value> for Medium {
    fn from(mut medium: Value) -> Self {
        let inner = medium
            .as_object_mut()
            .and_then(|it| it.remove("data").or_else(|| it.remove("url")));
        match inner.unwrap_or(medium) {
            Value::String(url) => Self { url },
            _ => Self { url: String::new() },
        }
    }
}

impl ToolCall {
    pub fn new(id: String, name: String, arguments: String) -> Self {
        Self {
            id,
            function: FunctionCall::new(name, arguments),
        }
    }
}

impl FunctionCall {
    fn new(name: String, arguments: String) -> Self {
        // Clients write this for a tool with no parameters, and templates parse it as JSON.
        let arguments = if arguments.trim().is_empty() {
            "{}".into()
        } else {
            arguments
        };
        Self { name, arguments }
    }
}

impl From<Map<String, Value>> for FunctionCall {
    fn from(mut call: Map<String, Value>) -> Self {
        let mut text = |name| match call.remove(name) {
            Some(Value::String(text)) => text,
            other => other.map(|json| json.to_string()).unwrap_or_default(),
        };
        Self::new(text("name"), text("arguments"))
    }
}
