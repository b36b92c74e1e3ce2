//! Counts the tokens in a list of prompts. llama-server reports only those of one.

use axum::http::Method;
use machine::Vm;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::http;

const MAX_TOKENS_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
struct Tokenized {
    tokens: Vec<IgnoredAny>,
}

/// Each prompt is JSON.
pub async fn count(vm: &Vm, prompts: &[Box<str>]) -> Option<u64> {
    let mut total = 0;
    for prompt in prompts {
        let question = format!(r#"{{"add_special": true, "content": {prompt}}}"#);
        let stream = vm.connect().await.ok()?;
        let answer = http::send(stream, Method::POST, "/tokenize", question.into()).await;
        let json = http::collect(answer.ok()?.into_body(), MAX_TOKENS_BYTES).await;
        let Tokenized { tokens } = serde_json::from_slice(&json.ok()?).ok()?;
        total += tokens.len() as u64;
    }
    Some(total)
}
