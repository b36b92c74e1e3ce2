//! A request that a VM is to answer, read from its API's JSON.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::answer::{ChoicesWriter, MessageWriter, NativeWriter, ResponseWriter};
use crate::batch::{Embeddings, Rerank};
use crate::{Batch, Chat, Completions, Endpoint, History, Invalid, Writer, chat, fields};

#[derive(Debug)]
pub enum Request {
    Chat(Chat, Box<dyn Writer>),
    Completions(Completions, Box<dyn Writer>),
    CountTokens(Chat),
    Batch(Box<dyn Batch>),
    /// The body for llama-server.
    Tokenize(Value),
}

impl Request {
    /// Whether reading `body` may take long though it is small: it may have a schema or a grammar, or refer to a stored response.
    pub fn is_slow_to_read(body: &Value) -> bool {
        let fields = "extra_params grammar json_schema output_config output_format previous_response_id response_format text tools";
        let is_plain = |item: &Value| item["type"].is_null() || item["type"] == "message";
        fields.split(' ').any(|name| !body[name].is_null())
            || !body["input"].as_array().into_iter().flatten().all(is_plain)
    }

    /// Checks and reads a body. Its answer will name `model`.
    pub fn new(
        endpoint: Endpoint,
        mut body: Value,
        model: &str,
        history: Arc<dyn History>,
    ) -> Result<Self, Invalid> {
        fields::check(fields::of(endpoint), &mut body)?;
        Ok(match endpoint {
            Endpoint::Chat => {
                let chat = chat::openai::read(typed(body)?)?;
                let writer = ChoicesWriter::for_chat(model, &chat.options);
                Self::Chat(chat, Box::new(writer))
            }
            Endpoint::Responses => {
                let mut writer = ResponseWriter::new(model, &body);
                let (chat, input) = chat::responses::read(typed(body)?, &*history)?;
                writer.prepare(&chat, input, history);
                Self::Chat(chat, Box::new(writer))
            }
            Endpoint::Messages => {
                let chat = chat::anthropic::read(typed(body)?)?;
                let writer = MessageWriter::new(model, &chat.options);
                Self::Chat(chat, Box::new(writer))
            }
            Endpoint::CountTokens => Self::CountTokens(chat::anthropic::read(typed(body)?)?),
            Endpoint::Completions | Endpoint::Completion => {
                let completions = Completions::new(into_map(body))?;
                let writer: Box<dyn Writer> = match endpoint {
                    Endpoint::Completion => {
                        Box::new(NativeWriter::new(model, &completions.options))
                    }
                    _ => Box::new(ChoicesWriter::for_completions(model, &completions.options)),
                };
                Self::Completions(completions, writer)
            }
            Endpoint::Embeddings => Self::Batch(Box::new(Embeddings::new(model, into_map(body))?)),
            Endpoint::Rerank => Self::Batch(Box::new(Rerank::new(model, into_map(body))?)),
            Endpoint::Tokenize => Self::Tokenize(body),
        })
    }
}

/// Checks and reads a body for the chat route, whose answer is not ours to write.
pub(crate) fn read_chat(mut body: Value) -> Result<Chat, Invalid> {
    fields::check(fields::of(Endpoint::Chat), &mut body)?;
    chat::openai::read(typed(body)?)
}

fn into_map(checked: Value) -> Map<String, Value> {
    match checked {
        Value::Object(map) => map,
        _ => unreachable!("a checked body is an object"),
    }
}

fn typed<T: DeserializeOwned>(checked: Value) -> Result<T, Invalid> {
    // The error could quote a prompt, and the table has already named every fault that it knows.
    T::deserialize(checked)
        .map_err(|_| Invalid::new("", "has a field that does not belong where it is"))
}
