//! Counts a remote's tokens as it passes. An event is scanned once, and parsed only if it has
//! counts in it.

use std::time::{Duration, Instant};

use api::Tokens;
use axum::http::StatusCode;
use bytes::Bytes;
use ledger::Outcome;
use memchr::{memchr_iter, memrchr};
use serde_json::value::RawValue;

use super::report::ReportedUsage;
use crate::failure::Failure;

/// The cap on a token count. No real count comes near it, and the ledger can sum billions of these.
const MAX_COUNT: u64 = u32::MAX as u64;

#[derive(Debug, Default)]
pub struct TokenCounter {
    /// The counts that the server has reported.
    counts: Tokens,
    /// The number of events with a token since that report.
    tokens: u64,
    pub first_token: Option<Instant>,
    is_finished: bool,
    /// Whether to drop the usage event, because we asked for the counts and the client did not.
    hides_usage: bool,
}

/// How a stream goes on after some events.
#[derive(Debug)]
pub enum StreamState {
    Open,
    End(Outcome),
    Error(Failure),
}

/// The flags that a scan finds in an event.
#[derive(Default)]
struct EventFlags {
    token: bool,
    counts: bool,
    error: bool,
    /// Whether a choice is complete.
    finish: bool,
    end: Option<Outcome>,
}

impl EventFlags {
    /// Scans an event. Quotes inside a string are escaped, so a model's text cannot pass for a field's name.
    fn of(data: &[u8]) -> Self {
        let mut flags = Self::default();
        if data == b"[DONE]" {
            flags.end = Some(Outcome::Ok);
        }
        for colon in memchr_iter(b':', data) {
            let Some(before) = data[..colon].strip_suffix(b"\"") else {
                continue;
            };
            let name = &before[memrchr(b'"', before).map_or(0, |quote| quote + 1)..];
            match (name, data[colon + 1..].trim_ascii_start()) {
                (
                    b"content" | b"text" | b"delta" | b"reasoning_content" | b"reasoning"
                    | b"thinking" | b"arguments" | b"partial_json",
                    [b'"', first, ..],
                ) => flags.token |= *first != b'"',
                (b"usage" | b"timings", [b'{', ..]) => flags.counts = true,
                (b"error", [b'{' | b'"', ..]) => flags.error = true,
                (b"finish_reason", [b'"', first, ..]) => flags.finish |= *first != b'"',
                (b"type", [b'"', rest @ ..]) => match rest.split(|&byte| byte == b'"').next() {
                    Some(b"message_stop" | b"response.completed" | b"response.incomplete") => {
                        flags.end = Some(Outcome::Ok);
                    }
                    Some(b"response.failed") => flags.end = Some(Outcome::Failed),
                    _ => {}
                },
                _ => {}
            }
        }
        flags
    }
}

impl TokenCounter {
    pub fn new(hides_usage: bool) -> Self {
        Self {
            hides_usage,
            ..Self::default()
        }
    }

    /// Counts an answer that was not streamed. `None` if it is not JSON.
    pub fn of_whole(json: &[u8]) -> Option<Self> {
        serde_json::from_slice::<&RawValue>(json).ok()?;
        let (mut counter, report) = (Self::default(), ReportedUsage::of(json));
        counter.add(&report, true);
        // The first token came as long before the end as the rest took.
        let decoding = report
            .decode_ms()
            .map(|ms| Duration::try_from_secs_f64(ms / 1e3));
        counter.first_token = decoding.and_then(|time| Instant::now().checked_sub(time.ok()?));
        Some(counter)
    }

    /// Counts whole events, and returns the events that the client should get.
    pub fn events(&mut self, chunk: Bytes) -> (Bytes, StreamState) {
        let (mut end, mut hidden, mut state) = (chunk.len(), 0..0, StreamState::Open);
        for (event, data) in api::sse::split(&chunk) {
            let flags = EventFlags::of(data);
            self.count(&flags);
            let report = (flags.counts || flags.error).then(|| ReportedUsage::of(data));
            if chunk[event.clone()].starts_with(b"event: error\n")
                || report.as_ref().is_some_and(ReportedUsage::is_error)
            {
                state = StreamState::Error(Failure::reported(StatusCode::BAD_GATEWAY, data));
                end = event.start;
                break;
            }
            if let Some(report) = report {
                self.add(&report, flags.finish);
                if self.hides_usage && report.has_no_choices() {
                    hidden = event.clone();
                }
            }
            if let Some(outcome) = flags.end {
                (state, end) = (StreamState::End(outcome), event.end);
                break;
            }
        }
        if hidden.is_empty() {
            return (chunk.slice(..end), state);
        }
        let kept = [&chunk[..hidden.start], &chunk[hidden.end..end]];
        (kept.concat().into(), state)
    }

    fn count(&mut self, flags: &EventFlags) {
        self.tokens += u64::from(flags.token);
        self.is_finished |= flags.finish;
        if flags.token || flags.finish || flags.end.is_some() {
            self.first_token.get_or_insert_with(Instant::now);
        }
    }

    fn add(&mut self, report: &ReportedUsage<'_>, is_finish: bool) {
        let (usage, timings) = (report.usage(), report.timings());
        let Some(counts) = usage.or(timings) else {
            return;
        };
        // Anthropic's last event leaves the input out.
        self.counts.input = self.counts.input.max(counts.input);
        self.counts.cached = self.counts.cached.max(counts.cached);
        match timings {
            None => self.counts.output = counts.output,
            // llama-server reports each choice on its own.
            Some(_) if usage.is_some() || is_finish => self.counts.output += counts.output,
            Some(_) => return,
        }
        self.tokens = 0;
    }

    /// Whether the stream may end here, though it has had no closing event.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub fn counts(&self) -> Tokens {
        Tokens {
            output: (self.counts.output + self.tokens).min(MAX_COUNT),
            ..self.counts
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(counter: &mut TokenCounter, events: &[&str]) -> (Bytes, StreamState) {
        let chunk: String = events
            .iter()
            .map(|data| format!("data: {data}\n\n"))
            .collect();
        counter.events(chunk.into())
    }

    const TOKEN: &str = r#"{"choices": [{"delta": {"content": "a"}}], "usage": null}"#;

    #[test]
    fn tokens_are_counted_until_the_server_says_better() {
        let mut counter = TokenCounter::new(true);
        feed(
            &mut counter,
            &[r#"{"choices": [{"delta": {"role": "assistant", "content": ""}}]}"#],
        );
        assert_eq!(counter.first_token, None);
        feed(&mut counter, &[TOKEN, TOKEN]);
        assert_eq!(counter.counts().output, 2);

        let usage = r#"{"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 4}}"#;
        let (chunk, state) = feed(&mut counter, &[TOKEN, usage, "[DONE]", TOKEN]);
        assert_eq!(chunk, format!("data: {TOKEN}\n\ndata: [DONE]\n\n"));
        assert!(matches!(state, StreamState::End(Outcome::Ok)));
        assert_eq!((counter.counts().input, counter.counts().output), (7, 4));
    }

    #[test]
    fn a_models_text_is_not_taken_for_fields() {
        let text = r#""error": {}, "type": "message_stop", "finish_reason": "stop", data: [DONE]"#;
        let event = serde_json::json!({"content": text}).to_string();
        let mut counter = TokenCounter::default();
        assert!(matches!(feed(&mut counter, &[&event]).1, StreamState::Open));
        assert!(!counter.is_finished());
    }

    #[test]
    fn an_error_event_ends_the_stream() {
        let error = r#"{"error": {"message": "oh"}}"#;
        let (chunk, state) = feed(&mut TokenCounter::default(), &[TOKEN, error, "[DONE]"]);
        assert_eq!(chunk, format!("data: {TOKEN}\n\n"));
        assert!(matches!(state, StreamState::Error(failure) if failure.message == "oh"));
    }

    #[test]
    fn llama_servers_choices_add_up() {
        let timings = r#""timings": {"cache_n": 2, "prompt_n": 3, "predicted_n": 4}"#;
        let (going, last) = (
            format!("{{{timings}}}"),
            format!(r#"{{"choices": [{{"finish_reason": "stop"}}], {timings}}}"#),
        );
        let mut counter = TokenCounter::default();
        feed(&mut counter, &[&going, &last, &last]);
        let Tokens {
            input,
            cached,
            output,
        } = counter.counts();
        assert_eq!((input, cached, output), (5, 2, 8));
    }
}
