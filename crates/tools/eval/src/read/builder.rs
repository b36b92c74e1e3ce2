//! Makes cases of fields, and gathers the faults, so that one run shows several.

use std::collections::HashMap;
use std::sync::Arc;

use regex::Regex;
use serde_json::Value;

use super::Suite;
use super::field::{Datum, Field};
use crate::expectation::{Expectation, canonical};
use crate::schema::Schema;
use crate::{Case, Fault, MAX_CASES, Problem, excerpt};

const MAX_PROBLEMS: usize = 10;
const MAX_IGNORED_NAMES: usize = 20;

/// One case, as its format has read it.
#[derive(Debug, Default)]
pub struct Draft {
    pub fields: Vec<(Field, Datum)>,
    /// The names of what else it holds.
    pub ignored: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Builder {
    pub notes: Vec<String>,
    cases: Vec<Case>,
    problems: Vec<Problem>,
    ignored: Vec<String>,
    /// A column is often filled down with one value, which is slow to compile and large.
    regexes: HashMap<String, Regex>,
    schemas: HashMap<String, Arc<Schema>>,
}

impl Builder {
    /// The error is a reason to read no further.
    pub fn add(&mut self, line: usize, draft: Result<Draft, Fault>) -> Result<(), Problem> {
        match draft.and_then(|draft| self.case(line, draft)) {
            Ok(_) if self.cases.len() == MAX_CASES => return Err(Fault::TooMany.at(line)),
            Ok(case) => self.cases.push(case),
            Err(_) if self.problems.len() == MAX_PROBLEMS => return Err(Fault::More.at(line)),
            Err(fault) => self.problems.push(fault.at(line)),
        }
        Ok(())
    }

    /// `last` is what ended the reading early.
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

    fn case(&mut self, line: usize, draft: Draft) -> Result<Case, Fault> {
        let mut case = Case {
            line,
            prompt: String::new(),
            system: None,
            max_tokens: None,
            expectations: Vec::new(),
        };
        for (field, datum) in draft.fields {
            let expected = &mut case.expectations;
            match field {
                _ if datum.is_blank() => {}
                Field::Prompt => case.prompt = text(field, datum)?,
                Field::System => case.system = Some(text(field, datum)?),
                Field::MaxTokens => case.max_tokens = Some(count(field, datum)?),
                Field::Equals => expected.push(equals(datum)?),
                Field::Contains => expected.extend(list(field, datum)?.map(Expectation::Contains)),
                Field::Regex => {
                    for pattern in list(field, datum)? {
                        expected.push(Expectation::Regex(self.regex(pattern)?));
                    }
                }
                Field::Schema => expected.push(Expectation::Schema(self.schema(datum)?)),
            }
        }
        if case.prompt.is_empty() {
            return Err(Fault::NoPrompt(draft.ignored));
        }
        if case.expectations.is_empty() {
            return Err(Fault::NoExpectation(draft.ignored));
        }
        for name in draft.ignored {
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
            // The lines before the last draw the pattern.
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

    fn schema(&mut self, datum: Datum) -> Result<Arc<Schema>, Fault> {
        let text = match datum {
            Datum::Text(text) => text,
            Datum::Object(value) => value.to_string(),
            Datum::Number(_) | Datum::List(_) => return Err(must(Field::Schema, "a JSON object")),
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
        let schema = Arc::new(Schema::new(value)?);
        self.schemas.insert(text, Arc::clone(&schema));
        Ok(schema)
    }
}

fn must(field: Field, rule: &'static str) -> Fault {
    let field = field.name();
    Fault::Type { field, rule }
}

fn text(field: Field, datum: Datum) -> Result<String, Fault> {
    match datum {
        Datum::Text(text) | Datum::Number(text) => Ok(text),
        Datum::List(_) | Datum::Object(_) => Err(must(field, "text")),
    }
}

fn count(field: Field, datum: Datum) -> Result<u32, Fault> {
    let text = text(field, datum).unwrap_or_default();
    // A data frame makes floats of a column that has gaps. 1.000 may be a thousand, and is refused.
    let digits = [".0", ",0", ".00", ",00"]
        .iter()
        .find_map(|zeros| text.trim().strip_suffix(zeros));
    let count = digits.unwrap_or(text.trim()).parse().ok();
    count
        .filter(|&count| count > 0)
        .ok_or(must(field, "a whole number above 0, such as 1024"))
}

fn equals(datum: Datum) -> Result<Expectation, Fault> {
    match datum {
        Datum::Text(text) => Ok(Expectation::Equals(canonical(text.trim()))),
        Datum::Number(number) => Ok(Expectation::EqualsNumber(number)),
        Datum::Object(value) => Ok(Expectation::EqualsJson(value)),
        Datum::List(_) => Err(Fault::EqualsList),
    }
}

fn list(field: Field, datum: Datum) -> Result<impl Iterator<Item = String>, Fault> {
    let items = match datum {
        Datum::Text(text) | Datum::Number(text) => vec![text],
        Datum::List(items) if !items.iter().any(String::is_empty) => items,
        _ => return Err(must(field, "text, or a list of texts that are not empty")),
    };
    Ok(items.into_iter().map(|item| canonical(&item)))
}
