//! Checks an answer against a JSON schema.
//!
//! llama-server's grammar keeps to a schema's shape, but not to all of its keywords.

use std::fmt;

use boon::{CompileError, Compiler, SchemaIndex, Schemas, SchemeUrlLoader, ValidationError};
use serde_json::Value;

/// The URL of our schema, since the validator requires one.
const ADDRESS: &str = "our:///schema";
const MAX_CAUSE_CHARS: usize = 200;
/// The most patterns of a client's that are compiled. Each may take 10 MB.
const MAX_PATTERNS: usize = 16;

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

    /// Compiles as much of a client's schema as can be. Clients write older drafts without saying so, and
    /// patterns that look ahead.
    pub(crate) fn lenient(schema: &Value) -> Option<Self> {
        let mut bare = schema.clone();
        let is_cheap = strip_patterns(&mut bare) <= MAX_PATTERNS;
        let mut candidates = is_cheap.then(|| schema.clone()).into_iter().chain([bare]);
        candidates.find_map(|mut schema| {
            Self::new(schema.clone()).ok().or_else(|| {
                schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
                Self::new(schema).ok()
            })
        })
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

/// Takes the patterns out of a schema, and returns how many there were.
fn strip_patterns(schema: &mut Value) -> usize {
    match schema {
        Value::Array(items) => items.iter_mut().map(strip_patterns).sum(),
        Value::Object(map) => {
            let mut count = usize::from(
                map.get("pattern").is_some_and(Value::is_string) && map.remove("pattern").is_some(),
            );
            if let Some(Value::Object(patterns)) = map.remove("patternProperties") {
                count += patterns.len();
                map.remove("additionalProperties");
            }
            let inner = map
                .iter_mut()
                .filter(|(name, _)| !matches!(name.as_str(), "const" | "enum"));
            count + inner.map(|(_, value)| strip_patterns(value)).sum::<usize>()
        }
        _ => 0,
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_cannot_be_compiled_is_left_out_and_the_rest_holds() {
        let items = json!([{"pattern": "^(?!a)", "maxLength": 1}, {"multipleOf": 7}]);
        let schema = Schema::lenient(&json!({"items": items})).unwrap();
        let fits = [json!(["a", 7]), json!(["bb", 7]), json!(["b", 8])]
            .map(|it| schema.check(&it).is_ok());
        assert_eq!(fits, [true, false, false]);
        assert!(
            Schema::lenient(&json!({"pattern": "^a"}))
                .unwrap()
                .check(&json!("b"))
                .is_err()
        );
    }
}
