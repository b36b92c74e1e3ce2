//! One case's request, timed as a client sees it.

use std::time::Duration;

use api::{CallPart, ChatRequest, Client};

use crate::{Call, Case, MAX_CALLS};

/// Every answer is kept for the report, and a faulty server may ignore `max_tokens`.
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Answer {
    /// The text as the model sent it, and as far as it got.
    pub text: String,
    pub calls: Vec<Call>,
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
    let chat = (case.chat.clone().model(model))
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
    let (mut bytes, mut openers) = (0, Vec::new());
    while let Some(chunk) = chunks.next().await? {
        let (now, count) = (
            chunk.received - asked,
            chunk.usage.map(|it| it.completion_tokens),
        );
        let is_output = !chunk.text.is_empty() || !chunk.calls.is_empty();
        // A model's thoughts are in its count of tokens, so they must be in its time too.
        if is_output || chunk.is_reasoning {
            first.get_or_insert(now);
        }
        // The stream's closing event waits for the ledger, which is not the model's time.
        if is_output || count.or(tokens) != tokens {
            (last, tokens) = (now, count.or(tokens));
        }
        let part_bytes = |part: &CallPart| part.id.len() + part.name.len() + part.arguments.len();
        bytes += chunk.text.len() + chunk.calls.iter().map(part_bytes).sum::<usize>();
        if bytes > MAX_ANSWER_BYTES {
            return Err(format!("the answer is over the limit of {MAX_ANSWER_BYTES} bytes").into());
        }
        answer.text.push_str(&chunk.text);
        answer.cut_short |= chunk.is_cut_short();
        for part in chunk.calls {
            add_part(&mut answer.calls, &mut openers, part)?;
        }
    }
    answer.first_token = first;
    if let (Some(first), Some(tokens @ 2..)) = (first, tokens)
        && last > first
    {
        answer.decode = Some((u64::from(tokens) - 1, last - first));
    }
    Ok(())
}

/// Adds a part to its call. `openers` has the first part of each of the `calls`.
fn add_part(
    calls: &mut Vec<Call>,
    openers: &mut Vec<CallPart>,
    part: CallPart,
) -> Result<(), String> {
    match openers.iter().rposition(|opener| part.continues(opener)) {
        Some(at) => {
            // Some servers repeat the name in every part.
            if calls[at].name != part.name {
                calls[at].name += &part.name;
            }
            calls[at].arguments += &part.arguments;
        }
        None if calls.len() == MAX_CALLS => {
            return Err(format!("the answer is over the limit of {MAX_CALLS} calls"));
        }
        None => {
            let CallPart {
                name, arguments, ..
            } = part.clone();
            calls.push(Call { name, arguments });
            openers.push(part);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_told_apart_however_a_server_numbers_their_parts() {
        let (first, second) = (Some(0), Some(1));
        let interleaved = [
            (first, "x", "a", "{"),
            (second, "y", "b", "[]"),
            (first, "", "", "}"),
        ];
        let repeated = [
            (first, "x", "a", "{"),
            (first, "x", "a", "}"),
            (first, "y", "b", "[]"),
        ];
        let unnumbered = [
            (None, "", "a", "{"),
            (None, "", "", "}"),
            (None, "", "b", "[]"),
        ];
        for parts in [interleaved, repeated, unnumbered] {
            let (mut calls, mut openers) = (Vec::new(), Vec::new());
            for (index, id, name, arguments) in parts {
                let [id, name, arguments] = [id, name, arguments].map(String::from);
                add_part(
                    &mut calls,
                    &mut openers,
                    CallPart {
                        index,
                        id,
                        name,
                        arguments,
                    },
                )
                .unwrap();
            }
            let calls = Vec::from_iter(calls.iter().map(Call::to_string));
            assert_eq!(calls, ["a({})", "b([])"], "{parts:?}");
        }
    }
}
