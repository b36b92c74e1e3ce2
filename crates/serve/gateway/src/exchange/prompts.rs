//! Counts the tokens in a list of prompts. llama-server reports only those of one.

use axum::http::Method;
use fleet::Vm;
use serde::Deserialize;
use serde::de::IgnoredAny;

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
        let stream = vm.instance.connect().await.ok()?;
        let json = net::unix::fetch(
            stream,
            Method::POST,
            "/tokenize",
            question.into(),
            MAX_TOKENS_BYTES,
        );
        let Tokenized { tokens } = serde_json::from_slice(&json.await?).ok()?;
        total += tokens.len() as u64;
    }
    Some(total)
}
