//! One streamed completion, timed as its chunks arrive.

use std::time::{Duration, Instant};

use api::{Chunk, Usage};

use crate::Error;

const MAX_TEXT_BYTES: usize = 1 << 20;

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

/// A timer of an answer's tokens.
#[derive(Debug, Default)]
pub struct Stopwatch {
    /// The arrival times of the first token and the latest.
    pub tokens: Option<(Instant, Instant)>,
    usage: Option<Usage>,
    text: String,
    fingerprint: Option<String>,
}

impl Stopwatch {
    pub fn feed(&mut self, chunk: &Chunk) {
        if self.text.len() < MAX_TEXT_BYTES {
            self.text.push_str(&chunk.text);
        }
        if chunk.is_token(self.tokens.is_none()) {
            let first = self.tokens.map_or(chunk.received, |(first, _)| first);
            self.tokens = Some((first, chunk.received));
        }
        if chunk.usage.is_some() {
            (self.usage, self.fingerprint) = (chunk.usage, chunk.fingerprint.as_deref().map(quote));
        }
    }

    pub fn finish(self, sent: Instant) -> Result<Completion, Error> {
        let (first_token, last_token) = self.tokens.ok_or(Error::Untimed(
            "no token was streamed; the endpoint must stream /v1/completions",
        ))?;
        let usage = self.usage.filter(|usage| usage.prompt_tokens > 0);
        Ok(Completion {
            sent,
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

/// Untrusted text, as one short line that is safe to show.
pub fn quote(text: &str) -> String {
    format!("{:.300}", terminal::one_line(text))
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    use super::*;

    /// Event `i` arrives after `i` seconds.
    async fn time(events: &[&str]) -> Result<Completion, Error> {
        let (mut watch, sent) = (Stopwatch::default(), Instant::now());
        for (second, data) in (0..).zip(events) {
            let mut chunks = api::Chunks::new(Full::from(format!(": ping\n\ndata:{data}\r\n\r\n")));
            let received = sent + Duration::from_secs(second);
            watch.feed(&Chunk {
                received,
                ..chunks.next().await.unwrap().unwrap()
            });
        }
        watch.finish(sent)
    }

    #[tokio::test]
    async fn only_tokens_move_the_clock() {
        let events = [
            r#"{"choices":[{"text":""}]}"#,
            r#"{"choices":[{"text":"a"}]}"#,
            r#"{"choices":[{"text":"b c"}],"usage":null}"#,
            r#"{"choices":[{"text":"","finish_reason":"length"}]}"#,
            r#"{"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":7}}"#,
        ];
        let completion = time(&events).await.unwrap();
        assert_eq!(completion.wait().as_secs(), 1);
        assert_eq!((completion.last_token - completion.sent).as_secs(), 2);
        assert_eq!(
            (
                completion.usage.completion_tokens,
                completion.usage.cached_tokens
            ),
            (7, None)
        );
        let why = async |events| time(events).await.unwrap_err().to_string();
        assert!(why(&events[..2]).await.contains("include_usage"));
        assert!(why(&events[..1]).await.contains("must stream"));
    }
}
