//! Where each API puts its token counts.

use api::Tokens;
use serde::Deserialize;
use serde_json::value::RawValue;

/// An answer or an event. Its parts are parsed one by one, so that a malformed part spoils no other.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ReportedUsage<'a> {
    #[serde(borrow)]
    usage: Option<&'a RawValue>,
    /// Anthropic's first event and Responses' last have their usage inside these two fields.
    message: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    /// A field of llama-server's own.
    timings: Option<&'a RawValue>,
    choices: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: Option<u32>,
    input_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    output_tokens: Option<u32>,
    /// The only count that some rerankers give.
    total_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
    input_tokens_details: Option<Details>,
    /// Anthropic's `input_tokens` leaves these two out.
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct Timings {
    cache_n: u32,
    prompt_n: u32,
    predicted_n: u32,
    predicted_ms: Option<f64>,
}

fn parse<'a, T: Deserialize<'a>>(part: Option<&'a RawValue>) -> Option<T> {
    T::deserialize(part?).ok()
}

impl<'a> ReportedUsage<'a> {
    pub fn of(json: &'a [u8]) -> Self {
        serde_json::from_slice(json).unwrap_or_default()
    }

    pub fn usage(&self) -> Option<Tokens> {
        let inner = || parse::<Self>(self.message.or(self.response))?.usage;
        let usage: Usage = parse(self.usage.or_else(inner))?;
        let number = |count: Option<u32>| count.map_or(0, u64::from);
        let output = number(usage.completion_tokens.or(usage.output_tokens));
        let apart =
            number(usage.cache_read_input_tokens) + number(usage.cache_creation_input_tokens);
        let details = usage.prompt_tokens_details.or(usage.input_tokens_details);
        let cached = details.and_then(|details| details.cached_tokens);
        Some(Tokens {
            input: match (usage.prompt_tokens, usage.input_tokens) {
                (Some(all), _) => all.into(),
                (None, Some(fresh)) => u64::from(fresh) + apart,
                (None, None) => number(usage.total_tokens).saturating_sub(output),
            },
            cached: number(cached.or(usage.cache_read_input_tokens)),
            output,
        })
    }

    pub fn timings(&self) -> Option<Tokens> {
        parse(self.timings).map(|timings: Timings| Tokens {
            input: u64::from(timings.cache_n) + u64::from(timings.prompt_n),
            cached: timings.cache_n.into(),
            output: timings.predicted_n.into(),
        })
    }

    /// The time from the first token to the last.
    pub fn decode_ms(&self) -> Option<f64> {
        parse::<Timings>(self.timings)?.predicted_ms
    }

    pub fn is_error(&self) -> bool {
        self.error.is_some()
    }

    pub fn has_no_choices(&self) -> bool {
        self.choices.is_none() || parse::<[(); 0]>(self.choices).is_some()
    }
}
