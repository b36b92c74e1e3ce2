//! Builds cases from fields, and collects the faults, so that one run shows several.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use api::Schema;
use regex::Regex;
use serde_json::Value;

use super::cell::Doubt;
use super::chat::RawChat;
use super::field::{Field, FieldValue};
use super::{Suite, calls};
use crate::exact_json::ExactJson;
use crate::expectation::{Expectation, Literal};
use crate::number::Number;
use crate::text::{canonical, excerpt};
use crate::{Case, Fault, MAX_CASES, Problem};

const MAX_PROBLEMS: usize = 10;
const MAX_IGNORED_NAMES: usize = 20;

/// One case as it was parsed, before validation.
#[derive(Debug, Default)]
pub struct RawCase {
    pub fields: Vec<(Field, FieldValue)>,
    /// The names of the case's other columns or keys.
    pub ignored: Vec<String>,
    /// The doubts about the case's cells, each with its explanation.
    pub doubts: Vec<(Doubt, String)>,
}

#[derive(Debug, Default)]
pub struct Builder {
    pub notes: Vec<String>,
    cases: Vec<Case>,
    problems: Vec<Problem>,
    ignored: Vec<String>,
    /// For each kind of doubt, the first warning and the number of cells.
    doubts: BTreeMap<Doubt, (String, usize)>,
    /// A cache of regexes, which are large and slow to compile. A column often repeats one value.
    regexes: HashMap<String, Regex>,
    schemas: HashMap<String, Arc<Schema>>,
}

impl Builder {
    /// Adds a case, or records its fault. An error means that reading must stop.
    pub fn add(&mut self, line: usize, raw_case: Result<RawCase, Fault>) -> Result<(), Problem> {
        match raw_case.and_then(|raw_case| self.case(line, raw_case)) {
            Ok(_) if self.cases.len() == MAX_CASES => return Err(Fault::TooMany.at(line)),
            Ok(case) => self.cases.push(case),
            Err(_) if self.problems.len() == MAX_PROBLEMS => return Err(Fault::More.at(line)),
            Err(fault) => self.problems.push(fault.at(line)),
        }
        Ok(())
    }

    /// The suite, or all its problems. `last` is the problem that ended the reading early, if any.
    pub fn finish(mut self, last: Option<Problem>) -> Result<Suite, Vec<Problem>> {
        self.problems.extend(last);
        if !self.problems.is_empty() {
            return Err(self.problems);
        }
        if !self.ignored.is_empty() {
            let names = excerpt(&self.ignored.join(", "));
            self.notes.push(format!("ignoring {names}"));
        }
        let warning = |(first, cells)| match cells {
            1 => first,
            _ => format!("{first} ({cells} cells are of this kind)"),
        };
        Ok(Suite {
            cases: self.cases,
            notes: self.notes,
            warnings: self.doubts.into_values().map(warning).collect(),
        })
    }

    fn case(&mut self, line: usize, raw_case: RawCase) -> Result<Case, Fault> {
        let (mut chat, mut expected) = (RawChat::default(), Vec::new());
        let (mut max_tokens, mut tool_calls) = (None, None);
        for (field, value) in raw_case.fields {
            match field {
                _ if value.is_blank() => {}
                Field::Prompt => chat.prompt = Some(text(field, value)?),
                Field::System => chat.system = Some(text(field, value)?),
                Field::Messages => chat.messages = Some(text(field, value)?),
                Field::Tools => chat.tools = Some(text(field, value)?),
                Field::ToolChoice => chat.tool_choice = Some(text(field, value)?),
                Field::MaxTokens => max_tokens = Some(count(field, value)?),
                Field::Equals => expected.push(equals(value)?),
                Field::Contains => expected.extend(contains(value)?.map(Expectation::Contains)),
                Field::Regex => {
                    for pattern in list(field, value)? {
                        expected.push(Expectation::Regex(self.regex(pattern)?));
                    }
                }
                Field::Schema => {
                    expected.push(Expectation::Schema(self.schema(text(field, value)?)?))
                }
                Field::ToolCalls => tool_calls = Some(text(field, value)?),
            }
        }
        let Some(chat) = chat.build()? else {
            return Err(Fault::NoPrompt(raw_case.ignored));
        };
        if let Some(text) = tool_calls {
            let calls = calls::read(&text, &chat, |schema| self.schema(schema))?;
            expected.push(Expectation::Calls(calls));
        }
        if expected.is_empty() {
            return Err(Fault::NoExpectation(raw_case.ignored));
        }
        for (doubt, explanation) in raw_case.doubts {
            let first = || (format!("line {line}: {explanation}"), 0);
            self.doubts.entry(doubt).or_insert_with(first).1 += 1;
        }
        for name in raw_case.ignored {
            if self.ignored.len() < MAX_IGNORED_NAMES && !self.ignored.contains(&name) {
                self.ignored.push(name);
            }
        }
        Ok(Case {
            line,
            chat,
            max_tokens,
            expectations: expected,
        })
    }

    fn regex(&mut self, pattern: String) -> Result<Regex, Fault> {
        if let Some(regex) = self.regexes.get(&pattern) {
            return Ok(regex.clone());
        }
        if pattern.contains('\x08') {
            return Err(Fault::Backspace);
        }
        let regex = Regex::new(&pattern).map_err(|error| {
            // The lines before the last only show the pattern.
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default();
            Fault::Regex {
                pattern: pattern.clone(),
                cause: cause.trim_start_matches("error: ").into(),
            }
        })?;
        self.regexes.insert(pattern, regex.clone());
        Ok(regex)
    }

    fn schema(&mut self, text: String) -> Result<Arc<Schema>, Fault> {
        if let Some(schema) = self.schemas.get(&text) {
            return Ok(Arc::clone(schema));
        }
        let value: Value = serde_json::from_str(&text).map_err(|cause| {
            Fault::Schema(format!(
                "{} is not JSON: {cause}; write it out in place, with straight double quotes",
                excerpt(&text)
            ))
        })?;
        if !(value.is_object() || value.is_boolean()) {
            return Err(must_be(Field::Schema, "a JSON object"));
        }
        let schema = Arc::new(crate::schema::compile(value)?);
        self.schemas.insert(text, Arc::clone(&schema));
        Ok(schema)
    }
}

fn must_be(field: Field, rule: &'static str) -> Fault {
    let field = field.into_str();
    Fault::Type { field, rule }
}

fn text(field: Field, value: FieldValue) -> Result<String, Fault> {
    match value {
        FieldValue::Text(text) | FieldValue::Scalar(text) => Ok(text),
        FieldValue::List(_) | FieldValue::Object(_) => Err(must_be(field, "text")),
    }
}

fn count(field: Field, value: FieldValue) -> Result<u32, Fault> {
    let text = text(field, value).unwrap_or_default();
    // A data frame makes floats of a column that has gaps. 1.000 may be one or a thousand, and is refused.
    let readings = Number::readings(&canonical(text.trim()));
    let mut counts =
        (readings.iter().filter(|it| it.unit.is_none())).filter_map(|it| it.value.count());
    match (counts.next(), counts.next()) {
        (Some(count), None) => Ok(count),
        _ => Err(must_be(
            field,
            "a whole number above 0, with no separator, such as 2000",
        )),
    }
}

fn equals(value: FieldValue) -> Result<Expectation, Fault> {
    match value {
        FieldValue::Text(text) => Ok(Expectation::Equals(Literal::Text(canonical(text.trim())))),
        FieldValue::Scalar(text) => Ok(Expectation::Equals(scalar(text))),
        FieldValue::Object(json) => match ExactJson::parse(&json) {
            Ok(value) => Ok(Expectation::EqualsJson(value, json)),
            Err(cause) => Err(Fault::Json(format!("{cause} of equals"))),
        },
        FieldValue::List(_) => Err(Fault::EqualsList),
    }
}

fn contains(value: FieldValue) -> Result<impl Iterator<Item = Literal>, Fault> {
    let literals = match value {
        FieldValue::Scalar(text) => vec![scalar(text)],
        texts => list(Field::Contains, texts)?.map(Literal::Text).collect(),
    };
    Ok(literals.into_iter())
}

fn scalar(text: String) -> Literal {
    Literal::of_value(&text).unwrap_or(Literal::Text(text))
}

fn list(field: Field, value: FieldValue) -> Result<impl Iterator<Item = String>, Fault> {
    let items = match value {
        FieldValue::Text(text) | FieldValue::Scalar(text) => vec![text],
        FieldValue::List(items) if !items.iter().any(String::is_empty) => items,
        _ => {
            return Err(must_be(
                field,
                "text, or a list of texts that are not empty",
            ));
        }
    };
    Ok(items.into_iter().map(|item| canonical(&item)))
}
