//! The settings of a request that generates text, whatever its API.

use serde_json::{Map, Value, json};

use crate::grammar::GrammarCost;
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
    pub(crate) grammar_cost: GrammarCost,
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
        if engine.get("samplers").is_some_and(has_infill) {
            return Err(Invalid::new(
                "samplers",
                "cannot have infill, whose time grows with the square of the vocabulary",
            ));
        }
        let mut grammar_cost = GrammarCost::default();
        if let Some(grammar) = engine
            .get("grammar")
            .and_then(Value::as_str)
            .filter(|it| !it.is_empty())
        {
            grammar_cost.add("grammar", GrammarCost::of_gbnf(grammar)?)?;
        } else {
            engine.remove("grammar");
        }
        if let Some(schema) = engine.get("json_schema") {
            grammar_cost.add("json_schema", GrammarCost::of_schema(schema)?)?;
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
            grammar_cost,
            engine,
        })
    }

    /// Whether the request has a grammar whose time no limit can bound.
    pub fn has_unbounded_grammar(&self) -> bool {
        self.grammar_cost.is_unbounded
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

/// Whether `samplers`, which is a list of names or a word of their initials, has the one for infilling.
fn has_infill(samplers: &Value) -> bool {
    match samplers {
        Value::String(initials) => initials.contains('i'),
        names => names
            .to_string()
            .to_lowercase()
            .replace(['-', '_'], "")
            .contains("infill"),
    }
}

/// Asks for a stream. Its first event then has the prompt's size, which is known even if the rest is lost.
pub(crate) fn stream(body: &mut Map<String, Value>) {
    json::extend(body, json!({"stream": true, "return_progress": true}));
}
