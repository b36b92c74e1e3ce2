//! Limits on schemas and grammars. llama-server writes each repetition out as rules, and tries every
//! alternative on every word of the vocabulary, while all of its slots wait.
//!
//! No limit on size bounds the time of an ambiguous grammar. The guest's driver ends such a request.

mod gbnf;
mod schema;

use serde_json::Value;

use crate::Invalid;

/// The longest pattern, reference or character class.
const MAX_TEXT_BYTES: usize = 2048;
/// The most repetitions in all the schemas and the grammar of a request.
const MAX_REPETITIONS: usize = 250_000;
/// The most times that llama-server writes one repetition out.
const LONGEST_REPETITION: usize = 2000;

/// What a request's schemas and grammar cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct GrammarCost {
    repetitions: usize,
    /// Whether their size does not bound their time: one is in GBNF, or is recursive. If that is also
    /// ambiguous, each token may take twice as long as the one before it.
    pub is_unbounded: bool,
}

impl GrammarCost {
    /// Fails if the schema is past a limit.
    pub fn of_schema(schema: &Value) -> Result<Self, Invalid> {
        schema::cost(schema)
    }

    /// Fails if the grammar is past a limit.
    pub fn of_gbnf(grammar: &str) -> Result<Self, Invalid> {
        Ok(Self {
            repetitions: gbnf::check(grammar).map_err(|reason| Invalid::new("grammar", reason))?,
            is_unbounded: true,
        })
    }

    /// Adds the cost of the request's `field`. Fails if the sum is past the limit.
    pub fn add(&mut self, field: &str, other: Self) -> Result<(), Invalid> {
        self.repetitions += other.repetitions;
        self.is_unbounded |= other.is_unbounded;
        let reason = || {
            format!(
                "takes the request past {MAX_REPETITIONS} repetitions, which are the sum of all bounds on lengths"
            )
        };
        (self.repetitions <= MAX_REPETITIONS)
            .then_some(())
            .ok_or_else(|| Invalid::new(field, reason()))
    }
}
