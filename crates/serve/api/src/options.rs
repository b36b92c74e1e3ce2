//! The settings of a request that generates text, whatever its API.

use serde_json::{Map, Value, json};

use crate::{Event, Invalid, json};

/// The most log-probabilities that llama-server is asked for in one body. It builds each of them as a tree.
const MAX_WHOLE_LOGPROBS: usize = 20_000;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub streams: bool,
    /// The number of answers to each prompt.
    pub choices: usize,
    pub(crate) max_tokens: Option<usize>,
    /// The number of alternatives for each token, if log-probabilities are wanted.
    pub(crate) top_logprobs: Option<usize>,
    /// Whether a stream ends with the counts of tokens.
    pub(crate) has_usage: bool,
    /// The fields that go to llama-server as they are.
    pub(crate) engine: Map<String, Value>,
}

impl Options {
    /// Reads what is left of a checked request once its API has taken its own fields.
    pub(crate) fn new(mut engine: Map<String, Value>) -> Result<Self, Invalid> {
        let extra = engine.remove("extra_params").unwrap_or_default();
        json::extend(&mut engine, extra);
        if let Some(penalty) = engine.remove("repetition_penalty") {
            engine.entry("repeat_penalty").or_insert(penalty);
        }
        // The first that is given counts.
        let mut take = |names: &str| {
            let given = Vec::from_iter(names.split(' ').filter_map(|name| engine.remove(name)));
            given.into_iter().next().unwrap_or_default()
        };
        let count = |value: &Value| value.as_u64()?.try_into().ok();
        let top_logprobs = match (take("logprobs"), count(&take("top_logprobs"))) {
            (Value::Bool(true), top) => top.or(Some(0)),
            (_, Some(1..)) => {
                return Err(Invalid::new("top_logprobs", "needs logprobs to be true"));
            }
            (number, _) => count(&number),
        };
        take("model");
        Ok(Self {
            streams: take("stream") == true,
            choices: count(&take("n_cmpl n")).unwrap_or(1),
            max_tokens: count(&take(
                "n_predict max_completion_tokens max_tokens max_output_tokens",
            )),
            top_logprobs: count(&take("n_probs"))
                .filter(|top| *top > 0)
                .or(top_logprobs),
            has_usage: take("stream_options")["include_usage"] == true,
            engine,
        })
    }

    pub fn biases(&self) -> Option<&Value> {
        self.engine.get("logit_bias")
    }

    pub(crate) fn is_set(&self, name: &str) -> bool {
        self.engine.get(name).is_some_and(|value| value == true)
    }

    /// The body for one choice, still without its prompt, in a VM whose context is `ctx`.
    pub(crate) fn body(&self, choice: usize, ctx: usize) -> Map<String, Value> {
        let mut body = self.engine.clone();
        body.extend(
            self.max_tokens
                .map(|most| ("n_predict".into(), most.into())),
        );
        body.extend(
            self.top_logprobs
                .map(|top| ("n_probs".into(), top.max(1).into())),
        );
        if choice > 0 {
            // The prompt is charged once, so it is computed once.
            body.insert("cache_prompt".into(), true.into());
            // llama-server has seeds of 32 bits, and -1 stands for a random one.
            if let Some(seed) = body
                .get("seed")
                .and_then(Value::as_i64)
                .filter(|it| *it != -1)
            {
                body.insert(
                    "seed".into(),
                    ((seed & 0xffff_ffff).unsigned_abs() + choice as u64).into(),
                );
            }
        }
        let tokens = self.max_tokens.unwrap_or(ctx).min(ctx);
        if self.streams
            || self
                .top_logprobs
                .is_some_and(|top| tokens * (top + 1) > MAX_WHOLE_LOGPROBS)
        {
            stream(&mut body);
        }
        body
    }

    /// Takes out of an event what llama-server cannot be told to leave out.
    pub fn trim(&self, event: &mut Event) {
        if self.max_tokens == Some(0) {
            event.clear();
        }
        for token in event
            .logprobs
            .iter_mut()
            .filter(|_| self.top_logprobs == Some(0))
        {
            token.insert("top_logprobs".into(), json!([]));
        }
    }
}

/// Asks for a stream. Its first event then has the prompt's size, which is known even if the rest is lost.
pub(crate) fn stream(body: &mut Map<String, Value>) {
    json::extend(body, json!({"stream": true, "return_progress": true}));
}
