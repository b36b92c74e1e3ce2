//! One case's request, timed as a client sees it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use eval::Case;
use gateway::Client;
use serde_json::{Value, json};

use super::subject::Kind;

/// Every answer is kept for the report, and a faulty server may ignore `max_tokens`.
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Answer {
    /// As the model sent it, and as far as it got.
    pub text: String,
    pub error: Option<String>,
    pub cut_short: bool,
    pub first_token: Option<Duration>,
    /// The tokens after the first, and the time that they took.
    pub decode: Option<(u64, Duration)>,
}

pub async fn ask(client: &Client, kind: &Kind, case: &Case, max_tokens: u32) -> Answer {
    let mut answer = Answer::default();
    if let Err(error) = stream(client, &body(kind, case, max_tokens), &mut answer).await {
        answer.error = Some(error.to_string());
    }
    answer
}

fn body(kind: &Kind, case: &Case, max_tokens: u32) -> Value {
    let system = case.system.iter().map(|text| ("system", text));
    let messages: Vec<_> = (system.chain([("user", &case.prompt)]))
        .map(|(role, content)| json!({"role": role, "content": content}))
        .collect();
    let mut body = json!({
        "messages": messages,
        "max_tokens": case.max_tokens.unwrap_or(max_tokens),
        "temperature": 0,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    match kind {
        Kind::Remote { name } => body["model"] = name.as_str().into(),
        Kind::Vm(target) => {
            body["model"] = target.name().into();
            // With the engine's kernels, the answer would depend on which case the clone had before.
            body["cache_prompt"] = false.into();
        }
    }
    body
}

async fn stream(client: &Client, body: &Value, answer: &mut Answer) -> Result<()> {
    let asked = Instant::now();
    let mut chat = client.chat_with(body).await?;
    let (mut first, mut last, mut tokens) = (None, Duration::ZERO, None);
    while let Some(piece) = chat.next().await? {
        let now = asked.elapsed();
        // A model's thoughts are in its count of tokens, so they must be in its time too.
        if !piece.is_empty() || chat.has_reasoned {
            first.get_or_insert(now);
        }
        // The stream's closing event waits for the ledger, which is not the model's time.
        if !piece.is_empty() || chat.output_tokens != tokens {
            (last, tokens) = (now, chat.output_tokens);
        }
        ensure!(
            answer.text.len() + piece.len() <= MAX_ANSWER_BYTES,
            "the answer is over the limit of {MAX_ANSWER_BYTES} bytes"
        );
        answer.text.push_str(&piece);
    }
    answer.cut_short = chat.cut_short;
    answer.first_token = first;
    if let (Some(first), Some(tokens @ 2..)) = (first, tokens)
        && last > first
    {
        answer.decode = Some((tokens - 1, last - first));
    }
    Ok(())
}
