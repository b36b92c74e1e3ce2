//! One streamed completion, timed as its bytes arrive.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;

use crate::Error;

const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_TEXT_BYTES: usize = 1 << 20;
const MAX_QUOTE_CHARS: usize = 300;

#[derive(Clone, Debug)]
pub struct Completion {
    pub sent: Instant,
    pub first_token: Instant,
    pub last_token: Instant,
    pub usage: Usage,
    pub text: String,
    /// The server's name for its own build.
    pub fingerprint: Option<String>,
}

impl Completion {
    pub fn wait(&self) -> Duration {
        self.first_token - self.sent
    }
}

/// The server's counts. Events cannot be counted instead: one may hold several tokens.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Usage {
    pub prompt_tokens: u32,
    pub completion_tokens: u32,
    prompt_tokens_details: Option<Details>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

impl Usage {
    pub fn cached_tokens(&self) -> Option<u32> {
        self.prompt_tokens_details?.cached_tokens
    }
}

/// Reads server-sent events. It starts the clock when it is made.
#[derive(Debug)]
pub struct Stopwatch {
    sent: Instant,
    line: Vec<u8>,
    tokens: Option<(Instant, Instant)>,
    usage: Option<Usage>,
    text: String,
    fingerprint: Option<String>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self {
            sent: Instant::now(),
            line: Vec::new(),
            tokens: None,
            usage: None,
            text: String::new(),
            fingerprint: None,
        }
    }

    pub fn has_token(&self) -> bool {
        self.tokens.is_some()
    }

    /// `bytes` arrived together, at `now`.
    pub fn feed(&mut self, bytes: &[u8], now: Instant) -> Result<(), Error> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(piece);
            if self.line.len() > MAX_LINE_BYTES {
                return Err(Error::Untimed("it is not a stream of events; check --url"));
            }
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                // The last event is not JSON.
                if let Some(Ok(event)) = line.strip_prefix(b"data:").map(serde_json::from_slice) {
                    self.event(&event, now)?;
                }
            }
        }
        Ok(())
    }

    fn event(&mut self, event: &Value, now: Instant) -> Result<(), Error> {
        if !event["error"].is_null() {
            return Err(Error::Interrupted(complaint(event)));
        }
        let choice = &event["choices"][0];
        let text = choice["text"].as_str().unwrap_or_default();
        if self.text.len() < MAX_TEXT_BYTES {
            self.text.push_str(text);
        }
        let has_text = !text.is_empty();
        let is_end = !choice["finish_reason"].is_null();
        // Some tokens have no text. Neither have the events that open and close a stream, though a
        // stream that closes without any has computed a token too.
        match &mut self.tokens {
            None if has_text || is_end => self.tokens = Some((now, now)),
            Some((_, last)) if has_text || (choice.is_object() && !is_end) => *last = now,
            _ => {}
        }
        if let Ok(usage) = Usage::deserialize(&event["usage"]) {
            self.usage = Some(usage);
            self.fingerprint = event["system_fingerprint"].as_str().map(quote);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Completion, Error> {
        self.feed(b"\n", Instant::now())?;
        let (first_token, last_token) = self.tokens.ok_or(Error::Untimed(
            "no token was streamed; the endpoint must stream /v1/completions",
        ))?;
        let usage = self.usage.filter(|usage| usage.prompt_tokens > 0);
        Ok(Completion {
            sent: self.sent,
            first_token,
            last_token,
            usage: usage.ok_or(Error::Untimed(
                "it came without token counts; the endpoint must honour stream_options.include_usage",
            ))?,
            text: self.text,
            fingerprint: self.fingerprint,
        })
    }
}

/// What an error's body says, in any of the shapes that servers give it.
pub fn complaint(body: &Value) -> String {
    let places = [
        &body["error"]["message"],
        &body["error"],
        &body["message"],
        &body["detail"],
    ];
    quote(
        places
            .into_iter()
            .find_map(Value::as_str)
            .unwrap_or("it gave no reason"),
    )
}

/// Someone else's text, as one short line that is safe to show.
pub fn quote(text: &str) -> String {
    terminal::printable(text)
        .replace(['\n', '\t'], " ")
        .chars()
        .take(MAX_QUOTE_CHARS)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const USAGE: &str = r#"data: {"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":7}}"#;

    /// Piece `i` arrives after `i` seconds.
    fn time(pieces: &[&str]) -> Result<Completion, Error> {
        let mut watch = Stopwatch::start();
        for (second, piece) in (0..).zip(pieces) {
            watch.feed(piece.as_bytes(), watch.sent + Duration::from_secs(second))?;
        }
        watch.finish()
    }

    #[test]
    fn only_tokens_move_the_clock() {
        let completion = time(&[
            ": ping\n\ndata: {\"choices\":[{\"text\":\"\"}]}\n\ndata:{\"choi",
            "ces\":[{\"text\":\"a\"}]}\r\n\r\n",
            "data: {\"choices\":[{\"text\":\"b c\"}],\"usage\":null}\n\n",
            "data: {\"choices\":[{\"text\":\"\",\"finish_reason\":\"length\"}]}\n\n",
            USAGE,
            "\n\ndata: [DONE]\n\n",
        ])
        .unwrap();
        assert_eq!(completion.wait().as_secs(), 1);
        assert_eq!((completion.last_token - completion.sent).as_secs(), 2);
        assert_eq!(completion.usage.completion_tokens, 7);
        assert_eq!(completion.usage.cached_tokens(), None);
    }

    #[test]
    fn answers_that_cannot_be_timed_say_why() {
        let why = |text| time(&[text]).unwrap_err().to_string();
        assert!(why("data: {\"choices\":[{\"text\":\"a\"}]}\n\n").contains("include_usage"));
        assert!(why("{\"choices\":[{\"text\":\"a\"}]}").contains("must stream"));
        assert!(why("data: {\"error\":\"\\u001b[1mno memory\"}\n").ends_with(": no memory"));
    }
}
