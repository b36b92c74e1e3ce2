//! The chat that commands and MCP tools send.

use serde_json::{Map, Value, json};

use crate::request::read_chat;
use crate::{Invalid, Message, Role};

/// A request to the chat route. It always asks for a stream, and for the counts of tokens.
#[derive(Clone, Debug)]
pub struct ChatRequest {
    body: Value,
    /// Whether the temperature is only our own preference.
    is_greedy: bool,
}

impl ChatRequest {
    pub const PATH: &str = "/v1/chat/completions";

    /// Without a `model`, the gateway's only target answers.
    pub fn new(model: Option<&str>, messages: &[Message]) -> Self {
        let mut body = json!({"messages": messages, "stream": true, "stream_options": {"include_usage": true}});
        if let Some(model) = model {
            body["model"] = model.into();
        }
        Self {
            body,
            is_greedy: false,
        }
    }

    /// A chat of one prompt.
    pub fn of_prompt(model: Option<&str>, system: Option<&str>, prompt: &str) -> Self {
        let system = system.map(|text| Message::new(Role::System, text));
        let messages = system.into_iter().chain([Message::new(Role::User, prompt)]);
        Self::new(model, &Vec::from_iter(messages))
    }

    /// A chat of `fields` in OpenAI's form, such as `messages` and `tools`. It fails as a gateway would for a VM.
    pub fn checked(fields: Map<String, Value>) -> Result<Self, Invalid> {
        let add = |request: Self, (name, value): (String, Value)| request.with(&name, value);
        let request = fields.into_iter().fold(Self::new(None, &[]), add);
        read_chat(request.body.clone()).map(|_| request)
    }

    pub fn model(self, model: &str) -> Self {
        self.with("model", model)
    }

    /// Puts a system prompt before the messages.
    pub fn system(mut self, text: &str) -> Self {
        let messages = self.body["messages"].as_array_mut();
        let prompt = json!(Message::new(Role::System, text));
        messages.expect("it is made as a list").insert(0, prompt);
        self
    }

    pub fn max_tokens(self, tokens: u32) -> Self {
        self.with("max_tokens", tokens)
    }

    pub fn temperature(self, temperature: f64) -> Self {
        self.with("temperature", temperature)
    }

    /// Asks for the likeliest tokens, if the model lets its temperature be set.
    pub fn greedy(mut self) -> Self {
        self.is_greedy = true;
        self.with("temperature", 0)
    }

    pub fn schema(self, schema: Value) -> Self {
        let format =
            json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
        self.with("response_format", format)
    }

    /// Has a VM compute the whole prompt. Remotes do not know this field.
    pub fn uncached(self) -> Self {
        self.with("cache_prompt", false)
    }

    fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.body[name] = value.into();
        self
    }

    pub fn body(&self) -> &Value {
        &self.body
    }

    /// Changes what the message of a `refusal` names, and returns whether the request is worth sending again.
    /// OpenAI's reasoning models have another name for `max_tokens`, and only one temperature.
    pub fn adapt(&mut self, refusal: &str) -> bool {
        let body = self.body.as_object_mut().expect("it is made as an object");
        let mut take = |name| {
            refusal
                .contains(name)
                .then(|| body.shift_remove(name))
                .flatten()
        };
        if let Some(tokens) = take("max_tokens") {
            body.insert("max_completion_tokens".into(), tokens);
            return true;
        }
        self.is_greedy && take("temperature").is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_temperature_of_our_own_is_given_up() {
        let request = ChatRequest::of_prompt(None, None, "Hi").max_tokens(5);
        assert!(
            !request
                .clone()
                .temperature(0.0)
                .adapt("temperature must be 1")
        );

        let mut request = request.greedy();
        for refusal in ["max_tokens is unknown", "temperature must be 1"] {
            assert!(request.adapt(refusal) && !request.adapt(refusal));
        }
        assert_eq!(request.body()["max_completion_tokens"], 5);
        assert_eq!(request.body().get("temperature"), None);
    }
}
