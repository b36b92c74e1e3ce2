//! Counts the tokens in a list of prompts. llama-server reports the tokens of only one prompt.

use axum::http::Method;
use fleet::Vm;
use net::unix::fetch;
use serde::Deserialize;
use serde::de::IgnoredAny;

const MAX_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
struct Tokenized {
    tokens: Vec<IgnoredAny>,
}

/// The total of the prompts' tokens. Each prompt is JSON.
pub async fn count(vm: &Vm, prompts: &[Box<str>]) -> Option<u64> {
    let mut total = 0;
    for prompt in prompts {
        let body = format!(r#"{{"add_special": true, "content": {prompt}}}"#);
        let stream = vm.instance.connect().await.ok()?;
        let json = fetch(stream, Method::POST, "/tokenize", body.into(), MAX_BYTES).await?;
        let Tokenized { tokens } = serde_json::from_slice(&json).ok()?;
        total += tokens.len() as u64;
    }
    Some(total)
}
