//! Cases as JSON objects: one a line, spread over lines, or in a list.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::builder::{Builder, RawCase};
use super::field::{Field, FieldValue};
use super::newlines;
use crate::{Fault, Problem};

pub fn is_json(text: &str) -> bool {
    let start = skip_filler(text);
    // A table's title may start with a bracket too.
    let item = start.strip_prefix('[').map(skip_filler);
    start.starts_with('{') || item.is_some_and(|item| item.starts_with(['{', '[', ']', '"']))
}

pub fn read(text: &str, builder: &mut Builder) -> Result<(), Problem> {
    let (mut rest, mut line, mut open_list) = (text, 1, None);
    loop {
        let start = skip_filler(rest);
        line += newlines(&rest.as_bytes()[..rest.len() - start.len()]);
        let length = match (start.chars().next(), open_list) {
            (None, None) => return Ok(()),
            (None, Some(line)) => return Err(Fault::OpenList.at(line)),
            (Some('['), None) => {
                open_list = Some(line);
                1
            }
            (Some(']'), Some(_)) => {
                open_list = None;
                1
            }
            (Some('{'), _) => {
                let mut objects = serde_json::Deserializer::from_str(start).into_iter();
                let object = objects.next().expect("there is a brace to read");
                let Object(pairs) = object.map_err(|error| syntax(&error, line).at(line))?;
                builder.add(line, raw_case(pairs))?;
                objects.byte_offset()
            }
            (Some(_), _) => return Err(Fault::NotAnObject.at(line)),
        };
        line += newlines(&start.as_bytes()[..length]);
        rest = &start[length..];
    }
}

/// Skips whitespace, commas, comments and code fences, which can mean nothing else between cases.
fn skip_filler(mut text: &str) -> &str {
    loop {
        text = text.trim_start_matches(|c: char| c.is_whitespace() || c == ',');
        if !["#", "//", "```"].iter().any(|sign| text.starts_with(sign)) {
            return text;
        }
        text = text.split_once('\n').map_or("", |(_, rest)| rest);
    }
}

/// The fault for a syntax error. The parser counts lines from the case's start, which is at `line`.
fn syntax(error: &serde_json::Error, line: usize) -> Fault {
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or_default();
    let hint = match cause {
        "invalid escape" => r"; double each backslash, as in \\d",
        "key must be a string" => "; put it in straight double quotes",
        "expected value" => "; put text in straight double quotes, and null for NaN or None",
        _ if cause.starts_with("control character") => {
            r"; close the text, or write a line break as \n"
        }
        _ => "",
    };
    Fault::Json(match (error.line(), error.column()) {
        _ if error.is_eof() => "the file ends inside it".into(),
        (_, 0) => format!("{cause}{hint}"),
        (1, column) => format!("{cause} at column {column}{hint}"),
        (further, _) => format!("{cause} at line {}{hint}", line + further - 1),
    })
}

fn raw_case(pairs: Vec<(String, &RawValue)>) -> Result<RawCase, Fault> {
    let fields = Field::of_all(pairs.iter().map(|(name, _)| name.as_str()))?;
    let mut raw_case = RawCase::default();
    for ((name, raw), field) in pairs.into_iter().zip(fields) {
        match field {
            Some(field) => raw_case.fields.push((field, value(field, raw.get())?)),
            None => raw_case.ignored.push(name),
        }
    }
    Ok(raw_case)
}

fn value(field: Field, json: &str) -> Result<FieldValue, Fault> {
    let invalid = |error| Fault::Json(format!("{error} of {}", field.into_str()));
    Ok(match json.as_bytes() {
        [b'{' | b'[', ..] if field.is_json() => FieldValue::Text(json.into()),
        [b'{', ..] => FieldValue::Object(json.into()),
        [b'[', ..] => {
            let items: Vec<&RawValue> = serde_json::from_str(json).map_err(invalid)?;
            let items = items.iter().map(|item| scalar(item.get()));
            FieldValue::List(items.collect::<Result<_, _>>().map_err(invalid)?)
        }
        [b'-' | b'0'..=b'9' | b't' | b'f', ..] => FieldValue::Scalar(json.into()),
        _ => FieldValue::Text(scalar(json).map_err(invalid)?),
    })
}

/// The text of a JSON scalar. Empty for null, an object or an array.
fn scalar(json: &str) -> serde_json::Result<String> {
    match json.as_bytes() {
        [b'"', ..] => serde_json::from_str(json),
        b"null" | [b'{' | b'[', ..] => Ok(String::new()),
        _ => Ok(json.into()),
    }
}

/// An object's pairs, in order. A map would silently keep only the last of two equal keys.
struct Object<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(pair) = map.next_entry()? {
            self.0.push(pair);
        }
        Ok(self)
    }
}
