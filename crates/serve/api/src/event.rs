//! What llama-server says of one choice: an event of its stream, or its whole answer.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    /// The input tokens, including the cached ones.
    pub input: u64,
    pub cached: u64,
    pub output: u64,
}

impl AddAssign for Tokens {
    fn add_assign(&mut self, other: Self) {
        self.input += other.input;
        self.cached += other.cached;
        self.output += other.output;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Finish {
    Stop,
    Length,
    ToolCalls,
}

/// A stretch of an answer that some APIs give a block or an item of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Section {
    Reasoning,
    Text,
    /// The call with this index.
    Call(usize),
}

/// A part of a tool call. The first part has the id and the name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub(crate) struct CallDelta {
    pub index: usize,
    pub id: String,
    pub function: FunctionDelta,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub(crate) struct FunctionDelta {
    pub name: String,
    pub arguments: String,
}

#[derive(Clone, Debug, Default)]
pub struct Event {
    pub(crate) reasoning: String,
    pub(crate) text: String,
    pub(crate) calls: Vec<CallDelta>,
    pub(crate) logprobs: Vec<Map<String, Value>>,
    pub(crate) finish: Option<Finish>,
    /// The tokens of the prompt, if the event only reports on that.
    pub(crate) progress: Option<Progress>,
    timings: Option<Timings>,
    /// llama-server's other fields.
    pub(crate) rest: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Progress {
    pub total: u32,
    pub cache: u32,
    processed: u32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Timings {
    cache_n: u32,
    prompt_n: u32,
    predicted_n: u32,
    predicted_ms: Option<f64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    #[serde(alias = "message")]
    delta: Delta,
    text: Option<String>,
    logprobs: Option<Logprobs>,
    finish_reason: Option<Finish>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delta {
    content: Option<String>,
    reasoning_content: String,
    tool_calls: Vec<CallDelta>,
}

#[derive(Deserialize)]
struct Logprobs {
    content: Vec<Map<String, Value>>,
}

impl Event {
    /// Reads an object from the chat route, the completions route or `/completion`.
    pub fn new(mut rest: Map<String, Value>) -> serde_json::Result<Self> {
        let progress = rest
            .get("prompt_progress")
            .map(Progress::deserialize)
            .transpose()?;
        let timings = rest
            .get("timings")
            .and_then(|it| Timings::deserialize(it).ok());
        let mut choice = match rest.shift_remove("choices") {
            Some(choices) => Vec::<Choice>::deserialize(choices)?
                .pop()
                .unwrap_or_default(),
            None => Choice {
                text: rest
                    .get("content")
                    .and_then(Value::as_str)
                    .map(String::from),
                finish_reason: rest
                    .get("stop")
                    .filter(|it| **it == true)
                    .map(|_| Finish::Stop),
                ..Choice::default()
            },
        };
        // A whole answer does not number its calls.
        if rest.shift_remove("usage").is_some() {
            (0..)
                .zip(&mut choice.delta.tool_calls)
                .for_each(|(index, call)| call.index = index);
        }
        Ok(Self {
            reasoning: choice.delta.reasoning_content,
            text: choice.text.or(choice.delta.content).unwrap_or_default(),
            calls: choice.delta.tool_calls,
            logprobs: choice.logprobs.map(|it| it.content).unwrap_or_default(),
            finish: choice.finish_reason,
            progress,
            timings,
            rest,
        })
    }

    pub fn is_last(&self) -> bool {
        self.finish.is_some()
    }

    /// Whether the prompt is done, so that this event is of the answer.
    pub fn is_output(&self) -> bool {
        self.progress.is_none()
    }

    /// Whether the event has much besides its text.
    pub fn is_large(&self) -> bool {
        self.is_last()
            || !self.logprobs.is_empty()
            || self.rest.contains_key("completion_probabilities")
    }

    /// The bytes of text that the event adds to the answer.
    pub fn text_bytes(&self) -> usize {
        let call =
            |it: &CallDelta| it.id.len() + it.function.name.len() + it.function.arguments.len() + 1;
        self.reasoning.len() + self.text.len() + self.calls.iter().map(call).sum::<usize>()
    }

    /// Updates the tokens that have been computed. They are exact after the last event, and never too many.
    pub fn count(&self, tokens: &mut Tokens) {
        match (self.progress, self.timings) {
            (Some(progress), _) => {
                (tokens.input, tokens.cached) = (progress.processed.into(), progress.cache.into());
            }
            (None, Some(timings)) => {
                tokens.cached = timings.cache_n.into();
                tokens.input = tokens.cached + u64::from(timings.prompt_n);
                tokens.output = timings.predicted_n.into();
            }
            (None, None) => tokens.output += u64::from(self.text_bytes() > 0),
        }
    }

    /// The time from the first token to this event.
    pub fn decode_time(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.timings?.predicted_ms? / 1e3).ok()
    }

    /// Takes the answer's text out.
    pub(crate) fn clear(&mut self) {
        (self.reasoning, self.text, self.calls, self.logprobs) = Default::default();
    }
}
