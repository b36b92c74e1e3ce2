//! The checks that an answer must pass.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use api::Schema;
use regex::Regex;

use crate::call::{self, Call, ExpectedCall};
use crate::exact_json::ExactJson;
use crate::number::Number;
use crate::text::{excerpt, json_excerpt, narrow};

/// The numbers that a spreadsheet keeps for the days from 1900 to 2099, as far as they are not also years.
const DAY_NUMBERS: Range<u32> = 3000..73_051;

/// One check of an answer.
#[derive(Debug)]
pub enum Expectation {
    Equals(Literal),
    /// An object, and its text for messages.
    EqualsJson(ExactJson, String),
    Contains(Literal),
    Regex(Regex),
    Schema(Arc<Schema>),
    Calls(Vec<ExpectedCall>),
}

/// What an answer must equal or contain, each kind with its [canonical](crate::text::canonical) text.
///
/// Spreadsheets respell numbers and truth values, and leave no trace of that. So only their value counts.
#[derive(Debug)]
pub enum Literal {
    Text(String),
    Number(Number, String),
    /// `true` or `false`.
    Truth(String),
}

impl Expectation {
    /// Checks an answer. JSON is read from it as `sent`, and the rest from its canonical form.
    pub fn check(&self, sent: &str, answer: &str, calls: &[Call]) -> Result<(), String> {
        match self {
            Self::Equals(literal) => literal.equals(answer),
            Self::Contains(literal) => literal.is_in(answer),
            Self::EqualsJson(value, text) => ensure(
                json(sent, ExactJson::parse)? == *value,
                format!("does not equal {}", json_excerpt(text)),
            ),
            // Quoting would double its backslashes.
            Self::Regex(regex) => ensure(
                regex.is_match(answer),
                format!("does not match the regex {regex}"),
            ),
            Self::Schema(schema) => (schema.check(&json(sent, serde_json::from_str)?))
                .map_err(|misfit| misfit.to_string()),
            Self::Calls(expected) => call::check(expected, calls),
        }
    }
}

impl Literal {
    /// The number or the truth value that `text` spells, if any.
    pub fn of_value(text: &str) -> Option<Self> {
        let word = text.to_ascii_lowercase();
        match word.as_str() {
            "true" | "false" => Some(Self::Truth(word)),
            _ => Number::parse(&narrow(text)).map(|number| Self::Number(number, text.into())),
        }
    }

    fn equals(&self, answer: &str) -> Result<(), String> {
        let (holds, text) = match self {
            Self::Text(text) => (answer == text, text),
            Self::Truth(word) => (answer.eq_ignore_ascii_case(word), word),
            Self::Number(number, text) => {
                let miss = format!("does not equal the number {text}");
                return find(number, Number::parse(&narrow(answer)), answer, miss);
            }
        };
        ensure(holds, format!("does not equal {}", excerpt(text)))
    }

    fn is_in(&self, answer: &str) -> Result<(), String> {
        let (holds, text) = match self {
            Self::Text(text) => (answer.contains(text), text),
            Self::Truth(word) => (answer.to_ascii_lowercase().contains(word), word),
            Self::Number(number, text) => {
                let miss = format!("does not contain the number {text}");
                return find(number, Number::all_in(&narrow(answer)), answer, miss);
            }
        };
        ensure(holds, format!("does not contain {}", excerpt(text)))
    }
}

/// Looks for a number among those of an `answer`. A miss says so if a spreadsheet could be its cause.
fn find(
    wanted: &Number,
    numbers: impl IntoIterator<Item = Number>,
    answer: &str,
    mut miss: String,
) -> Result<(), String> {
    static DATE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\d+[-/.]\d\d?[-/.]\d+|\b(19|20)\d\d\b").expect("it is valid")
    });
    let mut has_value = false;
    for number in numbers.into_iter().filter(|it| it.value == wanted.value) {
        if number.unit == wanted.unit {
            return Ok(());
        }
        has_value = true;
    }
    if has_value {
        miss += ": only a percent or currency sign differs, which a spreadsheet's format may have added or dropped";
    } else if (wanted.value.count()).is_some_and(|it| DAY_NUMBERS.contains(&it))
        && DATE.is_match(answer)
    {
        miss += ": if a date was meant, a spreadsheet has saved the number of its day";
    }
    Err(miss)
}

fn ensure(holds: bool, miss: String) -> Result<(), String> {
    holds.then_some(()).ok_or(miss)
}

fn json<'a, T>(answer: &'a str, parse: fn(&'a str) -> serde_json::Result<T>) -> Result<T, String> {
    parse(answer).map_err(|cause| {
        if answer.contains("```") {
            "is not bare JSON: it has a Markdown code fence".into()
        } else {
            format!("is not JSON: {cause}")
        }
    })
}
