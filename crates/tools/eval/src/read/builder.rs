//! Builds cases from fields, and collects the faults, so that one run shows several.

use std::collections::HashMap;
use std::sync::Arc;

use api::Schema;
use regex::Regex;
use serde_json::Value;

use super::Suite;
use super::field::{Field, FieldValue};
use crate::expectation::{Expectation, canonical};
use crate::{Case, Fault, MAX_CASES, Problem, excerpt};

const MAX_PROBLEMS: usize = 10;
const MAX_IGNORED_NAMES: usize = 20;

/// One case as it was parsed, before validation.
#[derive(Debug, Default)]
pub struct RawCase {
    pub fields: Vec<(Field, FieldValue)>,
    /// The names of the case's other columns or keys.
    pub ignored: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Builder {
    pub notes: Vec<String>,
    cases: Vec<Case>,
    problems: Vec<Problem>,
    ignored: Vec<String>,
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
        Ok(Suite {
            cases: self.cases,
            notes: self.notes,
        })
    }

    fn case(&mut self, line: usize, raw_case: RawCase) -> Result<Case, Fault> {
        let mut case = Case {
            line,
            prompt: String::new(),
            system: None,
            max_tokens: None,
            expectations: Vec::new(),
        };
        for (field, value) in raw_case.fields {
            let expected = &mut case.expectations;
            match field {
                _ if value.is_blank() => {}
                Field::Prompt => case.prompt = text(field, value)?,
                Field::System => case.system = Some(text(field, value)?),
                Field::MaxTokens => case.max_tokens = Some(count(field, value)?),
                Field::Equals => expected.push(equals(value)?),
                Field::Contains => expected.extend(list(field, value)?.map(Expectation::Contains)),
                Field::Regex => {
                    for pattern in list(field, value)? {
                        expected.push(Expectation::Regex(self.regex(pattern)?));
                    }
                }
                Field::Schema => expected.push(Expectation::Schema(self.schema(value)?)),
            }
        }
        if case.prompt.is_empty() {
            return Err(Fault::NoPrompt(raw_case.ignored));
        }
        if case.expectations.is_empty() {
            return Err(Fault::NoExpectation(raw_case.ignored));
        }
        for name in raw_case.ignored {
            if self.ignored.len() < MAX_IGNORED_NAMES && !self.ignored.contains(&name) {
                self.ignored.push(name);
            }
        }
        Ok(case)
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

    fn schema(&mut self, value: FieldValue) -> Result<Arc<Schema>, Fault> {
        let text = match value {
            FieldValue::Text(text) => text,
            FieldValue::Object(value) => value.to_string(),
            FieldValue::Number(_) | FieldValue::List(_) => {
                return Err(must_be(Field::Schema, "a JSON object"));
            }
        };
        if let Some(schema) = self.schemas.get(&text) {
            return Ok(Arc::clone(schema));
        }
        let value: Value = serde_json::from_str(&text).map_err(|cause| {
            Fault::Schema(format!(
                "{} is not JSON: {cause}; write it out in place, with straight double quotes",
                excerpt(&text)
            ))
        })?;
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
        FieldValue::Text(text) | FieldValue::Number(text) => Ok(text),
        FieldValue::List(_) | FieldValue::Object(_) => Err(must_be(field, "text")),
    }
}

fn count(field: Field, value: FieldValue) -> Result<u32, Fault> {
    let text = text(field, value).unwrap_or_default();
    // A data frame makes floats of a column that has gaps. 1.000 may be a thousand, and is refused.
    let digits = [".0", ",0", ".00", ",00"]
        .iter()
        .find_map(|zeros| text.trim().strip_suffix(zeros));
    let count = digits.unwrap_or(text.trim()).parse().ok();
    count
        .filter(|&count| count > 0)
        .ok_or(must_be(field, "a whole number above 0, such as 1024"))
}

fn equals(value: FieldValue) -> Result<Expectation, Fault> {
    match value {
        FieldValue::Text(text) => Ok(Expectation::Equals(canonical(text.trim()))),
        FieldValue::Number(number) => Ok(Expectation::EqualsNumber(number)),
        FieldValue::Object(value) => Ok(Expectation::EqualsJson(value)),
        FieldValue::List(_) => Err(Fault::EqualsList),
    }
}

fn list(field: Field, value: FieldValue) -> Result<impl Iterator<Item = String>, Fault> {
    let items = match value {
        FieldValue::Text(text) | FieldValue::Number(text) => vec![text],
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
