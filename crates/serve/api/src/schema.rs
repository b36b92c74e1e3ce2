//! JSON schemas: limits on their size, and a check of an answer against one.
//!
//! llama-server's grammar keeps to a schema's shape, but not to all of its keywords.

use std::fmt;

use boon::{CompileError, Compiler, SchemaIndex, Schemas, SchemeUrlLoader, ValidationError};
use serde_json::{Map, Value};

use crate::Invalid;

/// The URL of our schema, since the validator requires one.
const ADDRESS: &str = "our:///schema";
const MAX_CAUSE_CHARS: usize = 200;

// Each holds with every `$ref` written out.
const MAX_VALUES: usize = 20_000;
const MAX_DEPTH: usize = 64;
const MAX_PROPERTIES: usize = 500;
const MAX_ALTERNATIVES: usize = 1000;
const MAX_PATTERNS: usize = 100;

/// A compiled schema. It reaches neither the network nor a file.
pub struct Schema {
    compiled: Schemas,
    root: SchemaIndex,
}

/// How an answer departs from a schema. It may quote the answer.
#[derive(Debug, thiserror::Error)]
#[error("does not fit the schema: {0}")]
pub struct Misfit(String);

impl Schema {
    /// The error goes on from "the schema".
    pub fn new(schema: Value) -> Result<Self, String> {
        let (mut compiler, mut compiled) = (Compiler::new(), Schemas::new());
        // The default loader opens files. This loader knows no scheme at all.
        compiler.use_loader(Box::new(SchemeUrlLoader::new()));
        compiler.enable_format_assertions();
        compiler.add_resource(ADDRESS, schema).map_err(fault)?;
        let root = compiler.compile(ADDRESS, &mut compiled).map_err(fault)?;
        Ok(Self { compiled, root })
    }

    pub fn check(&self, answer: &Value) -> Result<(), Misfit> {
        (self.compiled.validate(answer, self.root)).map_err(|error| Misfit(first_cause(&error)))
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Schema").finish_non_exhaustive()
    }
}

fn fault(error: CompileError) -> String {
    match error {
        CompileError::ValidationError { src, .. } => format!("is not valid: {}", first_cause(&src)),
        CompileError::LoadUrlError { url, .. } | CompileError::UnsupportedUrlScheme { url } => {
            let url = url.trim_start_matches("our:///");
            format!("refers to {url}, and nothing is fetched; copy that into its $defs")
        }
        error => format!("is not valid: {error:#}").replace(ADDRESS, ""),
    }
}

/// The innermost cause of an error. The outer errors only say that an inner one was found.
fn first_cause(mut error: &ValidationError<'_, '_>) -> String {
    while let Some(cause) = error.causes.first() {
        error = cause;
    }
    let cause = match error.instance_location.to_string().as_str() {
        "" => error.kind.to_string(),
        place => format!("at {place}, {}", error.kind),
    };
    cause.chars().take(MAX_CAUSE_CHARS).collect()
}

/// Fails if a schema is past a limit. Returns whether its size also bounds the time that a check takes,
/// which is not so if it is recursive.
pub(crate) fn check_size(schema: &Value) -> Result<bool, Invalid> {
    let mut size = Size {
        root: schema,
        open: vec![schema],
        values: 0,
        patterns: 0,
        is_bounded: true,
    };
    size.visit(schema, 0).map(|_| size.is_bounded)
}

struct Size<'a> {
    root: &'a Value,
    /// The targets of the references that are being followed.
    open: Vec<&'a Value>,
    values: usize,
    patterns: usize,
    is_bounded: bool,
}

impl<'a> Size<'a> {
    /// Returns the most alternatives that the grammar follows at once inside `value`.
    fn visit(&mut self, value: &'a Value, depth: usize) -> Result<usize, Invalid> {
        self.values += 1;
        limit(self.values, MAX_VALUES, "values")?;
        limit(depth, MAX_DEPTH, "levels")?;
        match value {
            Value::Array(items) => {
                (items.iter()).try_fold(1, |most, it| Ok(most.max(self.visit(it, depth + 1)?)))
            }
            Value::Object(map) => self.visit_object(map, depth),
            _ => Ok(1),
        }
    }

    fn visit_object(
        &mut self,
        map: &'a Map<String, Value>,
        depth: usize,
    ) -> Result<usize, Invalid> {
        limit(map.len(), MAX_PROPERTIES, "properties in one object")?;
        let mut most = 1;
        for (name, value) in map {
            let alternatives = match (name.as_str(), value) {
                ("anyOf" | "oneOf" | "enum", Value::Array(items)) => items
                    .iter()
                    .map(|it| self.visit(it, depth + 1))
                    .sum::<Result<_, _>>()?,
                ("type", Value::Array(types)) => {
                    // llama-server copies the rest of the schema for each.
                    limit(types.len(), 7, "types in one list")?;
                    if (1..types.len()).any(|at| types[..at].contains(&types[at])) {
                        return Err(Invalid::new("", "has a type twice in one list"));
                    }
                    1
                }
                ("$ref", Value::String(reference)) => self.follow(reference, depth)?,
                ("$dynamicRef" | "$recursiveRef" | "$id" | "id", Value::String(_)) if depth > 0 => {
                    self.is_bounded = false;
                    1
                }
                _ => self.visit(value, depth + 1)?,
            };
            self.patterns += match (name.as_str(), value) {
                ("pattern", Value::String(_)) => 1,
                ("patternProperties", Value::Object(patterns)) => patterns.len(),
                _ => 0,
            };
            most = alternatives.max(most);
        }
        limit(self.patterns, MAX_PATTERNS, "patterns")?;
        limit(most, MAX_ALTERNATIVES, "alternatives in one place")?;
        Ok(most)
    }

    fn follow(&mut self, reference: &str, depth: usize) -> Result<usize, Invalid> {
        let target = reference
            .strip_prefix('#')
            .and_then(|it| self.root.pointer(it));
        let is_new = |target: &&Value| !self.open.iter().any(|it| std::ptr::eq(*it, *target));
        let Some(target) = target.filter(is_new) else {
            self.is_bounded = false;
            return Ok(1);
        };
        self.open.push(target);
        let alternatives = self.visit(target, depth + 1);
        self.open.pop();
        alternatives
    }
}

fn limit(count: usize, most: usize, what: &str) -> Result<(), Invalid> {
    let past = || {
        Invalid::new(
            "",
            format!("has over {most} {what}, with each $ref written out"),
        )
    };
    (count <= most).then_some(()).ok_or_else(past)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A small schema in which each level has the one before it twice, under `keyword`.
    fn doubling(keyword: &str, levels: usize) -> Value {
        let mut schema =
            json!({"$defs": {"0": {"type": "string"}}, "$ref": format!("#/$defs/{levels}")});
        for level in 1..=levels {
            let inner = json!({"$ref": format!("#/$defs/{}", level - 1)});
            schema["$defs"][level.to_string()] = json!({keyword: [inner, inner]});
        }
        schema
    }

    #[test]
    fn references_count_as_often_as_they_are_followed() {
        assert_eq!(check_size(&doubling("anyOf", 5)), Ok(true));
        let refusal = |schema| check_size(&schema).unwrap_err().to_string();
        assert!(refusal(doubling("allOf", 16)).contains("20000 values"));
        assert!(refusal(doubling("anyOf", 10)).contains("1000 alternatives"));
    }

    #[test]
    fn a_recursive_schema_is_allowed_but_has_no_bound() {
        let node = json!({"properties": {"next": {"$ref": "#/$defs/node"}}});
        assert_eq!(
            check_size(&json!({"$defs": {"node": node}, "$ref": "#/$defs/node"})),
            Ok(false)
        );
    }
}
