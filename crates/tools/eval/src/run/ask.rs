//! One case's request, timed as a client sees it.

use std::time::Duration;

use api::{ChatRequest, Client};

use crate::Case;

/// Every answer is kept for the report, and a faulty server may ignore `max_tokens`.
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Answer {
    /// The text as the model sent it, and as far as it got.
    pub text: String,
    pub error: Option<String>,
    pub cut_short: bool,
    pub first_token: Option<Duration>,
    /// The tokens after the first, and the time that they took.
    pub decode: Option<(u64, Duration)>,
}

impl Answer {
    pub fn failed(error: &impl ToString) -> Self {
        Self {
            error: Some(error.to_string()),
            ..Self::default()
        }
    }
}

pub async fn ask(
    client: &Client,
    model: &str,
    is_local: bool,
    case: &Case,
    max_tokens: u32,
) -> Answer {
    let chat = ChatRequest::of_prompt(Some(model), case.system.as_deref(), &case.prompt);
    let chat = chat
        .max_tokens(case.max_tokens.unwrap_or(max_tokens))
        .greedy();
    // With the engine's kernels, the answer would depend on which case the clone had before.
    let chat = if is_local { chat.uncached() } else { chat };
    let mut answer = Answer::default();
    answer.error = stream(client, chat, &mut answer)
        .await
        .err()
        .map(|it| it.to_string());
    answer
}

async fn stream(
    client: &Client,
    chat: ChatRequest,
    answer: &mut Answer,
) -> Result<(), Box<dyn std::error::Error>> {
    let (mut chunks, asked) = client.chat(chat).await?;
    let (mut first, mut last, mut tokens) = (None, Duration::ZERO, None);
    while let Some(chunk) = chunks.next().await? {
        let (now, count) = (
            chunk.received - asked,
            chunk.usage.map(|it| it.completion_tokens),
        );
        // A model's thoughts are in its count of tokens, so they must be in its time too.
        if !chunk.text.is_empty() || chunk.is_reasoning {
            first.get_or_insert(now);
        }
        // The stream's closing event waits for the ledger, which is not the model's time.
        if !chunk.text.is_empty() || count.or(tokens) != tokens {
            (last, tokens) = (now, count.or(tokens));
        }
        if answer.text.len() + chunk.text.len() > MAX_ANSWER_BYTES {
            return Err(format!("the answer is over the limit of {MAX_ANSWER_BYTES} bytes").into());
        }
        answer.text.push_str(&chunk.text);
        answer.cut_short |= chunk.is_cut_short();
    }
    answer.first_token = first;
    if let (Some(first), Some(tokens @ 2..)) = (first, tokens)
        && last > first
    {
        answer.decode = Some((u64::from(tokens) - 1, last - first));
    }
    Ok(())
}
