//! The one request that is behind every tool that runs a model.

use api::ChatRequest;
use axum::http::Method;
use bytes::Bytes;
use http_body_util::Full;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::gateway::GatewayHandle;

const DEFAULT_MAX_TOKENS: u32 = 1024;

#[derive(Deserialize, JsonSchema)]
pub struct Options {
    /// A name from list_targets. May be left out if the gateway was started with just one.
    #[serde(alias = "model")]
    target: Option<String>,
    /// The most tokens to write. The default is 1024.
    #[schemars(transform = drop_format)]
    max_tokens: Option<u32>,
    /// Labels this call in the usage ledger.
    tag: Option<String>,
}

pub struct Chat {
    pub system: Option<String>,
    pub prompt: String,
    pub temperature: Option<f64>,
    /// The JSON Schema that the answer is held to. Such an answer is greedy.
    pub schema: Option<Value>,
}

#[derive(Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Reply {
    pub text: String,
    /// The text ends early, as max_tokens or the model's context was used up.
    pub cut_short: bool,
    #[serde(flatten)]
    pub tokens: Tokens,
}

#[derive(Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Tokens {
    #[schemars(transform = drop_format)]
    input_tokens: u64,
    #[schemars(transform = drop_format)]
    output_tokens: u64,
}

/// Removes an integer's format. JSON Schema has no format `uint64`, and clients' validators complain of it.
fn drop_format(schema: &mut Schema) {
    schema.remove("format");
}

impl Chat {
    /// Sends the chat. It asks for a stream, so that the ledger has the first token's time, and the
    /// tokens of a call that is cancelled.
    pub async fn ask(self, mut gateway: GatewayHandle, options: Options) -> Result<Reply, String> {
        let chat = ChatRequest::of_prompt(
            options.target.as_deref(),
            self.system.as_deref(),
            &self.prompt,
        );
        let mut chat = chat.max_tokens(options.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS));
        if let Some(temperature) = self.temperature {
            chat = chat.temperature(temperature);
        }
        if let Some(schema) = self.schema {
            chat = chat.schema(schema).greedy();
        }
        gateway.tag = options.tag.unwrap_or(gateway.tag);
        loop {
            let body = chat.body().to_string().into();
            match gateway.send(Method::POST, ChatRequest::PATH, body).await {
                Err(refusal) if chat.adapt(&refusal) => {}
                events => return Reply::from_events(events?).await,
            }
        }
    }
}

impl Reply {
    async fn from_events(events: Bytes) -> Result<Self, String> {
        let (mut reply, mut is_whole) = (Self::default(), false);
        let mut chunks = api::Chunks::new(Full::new(events));
        while let Some(chunk) = chunks.next().await.map_err(|error| error.to_string())? {
            reply.text += &chunk.text;
            is_whole |= chunk.finish_reason.is_some();
            reply.cut_short |= chunk.is_cut_short();
            if let Some(usage) = chunk.usage {
                reply.tokens.input_tokens = usage.prompt_tokens.into();
                reply.tokens.output_tokens = usage.completion_tokens.into();
            }
        }
        is_whole
            .then_some(reply)
            .ok_or("the answer broke off before its end; try again".into())
    }

    /// The text, as the JSON that a schema asked for.
    pub fn json(&self) -> Result<Value, String> {
        if self.cut_short {
            return Err(
                "the answer was cut short; raise max_tokens, shorten the text, or bound \
                        the schema's strings and arrays with maxLength and maxItems"
                    .into(),
            );
        }
        serde_json::from_str(&self.text).map_err(|cause| {
            format!("the answer is not JSON ({cause}); choose a target that follows schemas")
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const BEGUN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"Par\"}}]}\r\n\r\n";

    #[tokio::test]
    async fn half_an_answer_is_an_error() {
        let half = Reply::from_events(BEGUN.into()).await;
        assert!(half.unwrap_err().contains("broke off"));
        let failed = format!(
            "{BEGUN}data: {}\n\n",
            json!({"error": {"message": "it died"}})
        );
        assert_eq!(
            Reply::from_events(failed.into()).await,
            Err("it died".into())
        );
    }
}
