//! The checks that an answer must pass.

use std::sync::Arc;

use api::Schema;
use regex::Regex;
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use crate::excerpt;

/// One check of an answer. Its text is [canonical].
#[derive(Debug)]
pub enum Expectation {
    Equals(String),
    /// A number as it was written, since two long numbers could round to the same float.
    EqualsNumber(String),
    EqualsJson(Value),
    Contains(String),
    Regex(Regex),
    Schema(Arc<Schema>),
}

impl Expectation {
    /// Checks an answer. JSON is read from it as `sent`, and the rest from its canonical form.
    pub fn check(&self, sent: &str, answer: &str) -> Result<(), String> {
        let (holds, miss, expected) = match self {
            Self::Equals(text) => (answer == text, "does not equal", text.as_str()),
            Self::EqualsNumber(number) => {
                let holds = trim_zeros(answer) == trim_zeros(number);
                (holds, "does not equal", number.as_str())
            }
            Self::EqualsJson(value) if json(sent)? == *value => return Ok(()),
            Self::EqualsJson(value) => return Err(format!("does not equal {value}")),
            Self::Contains(text) => (answer.contains(text), "does not contain", text.as_str()),
            Self::Regex(regex) if regex.is_match(answer) => return Ok(()),
            // Quoting would double its backslashes.
            Self::Regex(regex) => return Err(format!("does not match the regex {regex}")),
            Self::Schema(schema) => {
                return schema
                    .check(&json(sent)?)
                    .map_err(|misfit| misfit.to_string());
            }
        };
        if holds {
            Ok(())
        } else {
            Err(format!("{miss} {}", excerpt(expected)))
        }
    }
}

/// The text without invisible differences: in line ends, no-break spaces and accent encoding.
pub fn canonical(text: &str) -> String {
    let text = text
        .replace("\r\n", "\n")
        .replace(['\u{a0}', '\u{202f}'], " ");
    text.nfc().collect()
}

/// A decimal without the zeros that end its fraction.
fn trim_zeros(number: &str) -> &str {
    match number.split_once('.') {
        Some((whole, fraction)) if fraction.parse::<u128>().is_ok() => {
            let short = number.trim_end_matches('0');
            if short.ends_with('.') { whole } else { short }
        }
        _ => number,
    }
}

fn json(answer: &str) -> Result<Value, String> {
    serde_json::from_str(answer).map_err(|cause| {
        if answer.contains("```") {
            "is not bare JSON: it has a Markdown code fence".into()
        } else {
            format!("is not JSON: {cause}")
        }
    })
}
