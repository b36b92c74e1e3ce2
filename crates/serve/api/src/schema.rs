//! Checks an answer against a JSON schema.
//!
//! llama-server's grammar keeps to a schema's shape, but not to all of its keywords.

use std::fmt;

use boon::{CompileError, Compiler, SchemaIndex, Schemas, SchemeUrlLoader, ValidationError};
use serde_json::Value;

/// The URL of our schema, since the validator requires one.
const ADDRESS: &str = "our:///schema";
const MAX_CAUSE_CHARS: usize = 200;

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
