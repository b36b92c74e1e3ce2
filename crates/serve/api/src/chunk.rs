//! A streamed answer of OpenAI's chat or completions API, as a client reads it.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use hyper::body::Body;
use serde_json::Value;

use crate::sse::{self, Events};

/// One event of the answer. A field of an odd type counts as absent, and spoils no other.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// The time of arrival, which is the same for chunks that arrived together.
    pub received: Instant,
    /// Whether the event has a choice. The one that carries the usage may have none.
    pub has_choice: bool,
    pub text: String,
    /// Whether the event holds some of the model's thoughts, which are not in `text`.
    pub is_reasoning: bool,
    pub calls: Vec<CallPart>,
    pub finish_reason: Option<String>,
    pub usage: Option<Usage>,
    /// The server's name for its own build.
    pub fingerprint: Option<String>,
}

/// A part of a call of a tool. The first part has the id and the name.
#[derive(Clone, Debug)]
pub struct CallPart {
    /// The call's number in its answer. Some servers leave it out, and some give every call 0.
    pub index: Option<u32>,
    pub id: String,
    pub name: String,
    pub arguments: String,
}

impl CallPart {
    /// Whether this part may be of the call that began with `opener`.
    pub fn continues(&self, opener: &Self) -> bool {
        let is_same_index = self.index.is_none() || self.index == opener.index;
        match self.id.as_str() {
            "" => is_same_index && (self.index.is_some() || self.name.is_empty()),
            id => is_same_index && id == opener.id,
        }
    }
}

/// The server's token counts. Events cannot be counted instead, as one may hold several tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: u32,
    pub cached_tokens: Option<u32>,
    pub completion_tokens: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum StreamError {
    #[error(transparent)]
    Events(#[from] sse::Error),
    /// The server has sent an error, and this is its message.
    #[error("{0}")]
    Reported(String),
}

#[derive(Debug)]
pub struct Chunks<B> {
    events: Events<B>,
    pending: VecDeque<Result<Chunk, StreamError>>,
}

impl<B: Body<Data = Bytes, Error: ToString> + Unpin> Chunks<B> {
    pub fn new(body: B) -> Self {
        Self {
            events: Events::new(body),
            pending: VecDeque::new(),
        }
    }

    /// `None` at the end of the stream.
    pub async fn next(&mut self) -> Result<Option<Chunk>, StreamError> {
        while self.pending.is_empty()
            && let Some(piece) = self.next_piece().await?
        {
            let received = Instant::now();
            // The last event is not JSON.
            let events =
                sse::split(&piece).filter_map(|(_, data)| serde_json::from_slice(data).ok());
            self.pending
                .extend(events.map(|event| Chunk::new(&event, received)));
        }
        self.pending.pop_front().transpose()
    }

    /// Some servers leave the blank line after their last event out.
    async fn next_piece(&mut self) -> Result<Option<Bytes>, sse::Error> {
        match self.events.next().await {
            Err(sse::Error::Truncated) => Ok(Some(self.events.finish_event())),
            piece => piece,
        }
    }
}

impl Chunk {
    fn new(event: &Value, received: Instant) -> Result<Self, StreamError> {
        if !event["error"].is_null() {
            return Err(StreamError::Reported(error_message(event)));
        }
        let (choice, usage) = (&event["choices"][0], &event["usage"]);
        let text = |value: &Value| {
            value
                .as_str()
                .filter(|text| !text.is_empty())
                .map(String::from)
        };
        let count = |value: &Value| value.as_u64()?.try_into().ok();
        let delta = &choice["delta"];
        let call_part = |call: &Value| CallPart {
            index: count(&call["index"]),
            id: text(&call["id"]).unwrap_or_default(),
            name: text(&call["function"]["name"]).unwrap_or_default(),
            arguments: match &call["function"]["arguments"] {
                object @ Value::Object(_) => object.to_string(),
                arguments => text(arguments).unwrap_or_default(),
            },
        };
        let calls = delta["tool_calls"].as_array().into_iter().flatten();
        Ok(Self {
            received,
            has_choice: choice.is_object(),
            text: text(&delta["content"])
                .or(text(&choice["text"]))
                .unwrap_or_default(),
            is_reasoning: text(&delta["reasoning_content"])
                .or(text(&delta["reasoning"]))
                .is_some(),
            calls: calls.map(call_part).collect(),
            finish_reason: text(&choice["finish_reason"]),
            usage: count(&usage["completion_tokens"]).map(|completion_tokens| Usage {
                prompt_tokens: count(&usage["prompt_tokens"]).unwrap_or(0),
                cached_tokens: count(&usage["prompt_tokens_details"]["cached_tokens"]),
                completion_tokens,
            }),
            fingerprint: text(&event["system_fingerprint"]),
        })
    }

    /// Whether the answer ends here because `max_tokens` or the context is used up.
    pub fn is_cut_short(&self) -> bool {
        self.finish_reason.as_deref() == Some("length")
    }

    /// Whether a token was computed for this chunk. Some tokens have no text. Neither have the events
    /// that open and close a stream, though a stream that closes without any has computed a token too.
    pub fn is_token(&self, is_first: bool) -> bool {
        !self.text.is_empty() || (self.has_choice && self.finish_reason.is_some() == is_first)
    }
}

/// The message in an error's body, in any of the shapes that servers give it, made safe to show.
pub fn error_message(body: &Value) -> String {
    let places = [
        &body["error"]["message"],
        &body["error"],
        &body["message"],
        &body["detail"],
    ];
    let message = places.into_iter().find_map(Value::as_str);
    terminal::printable(message.unwrap_or("the server gave no reason"))
}
