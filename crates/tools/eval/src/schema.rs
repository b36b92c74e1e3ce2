//! JSON Schemas that reach neither the network nor a file.

use std::fmt;

use boon::{CompileError, Compiler, SchemaIndex, Schemas, SchemeUrlLoader, ValidationError};
use serde_json::Value;

use crate::{Fault, MAX_SHOWN_CHARS};

/// The URL of our schema, since the validator requires one.
const ADDRESS: &str = "case:///schema";

/// The keywords that constrain. A schema with none of them at its top level accepts every answer.
const CONSTRAINTS: &str = "$ref $dynamicRef $recursiveRef additionalProperties allOf anyOf const \
    contains dependencies dependentRequired dependentSchemas enum exclusiveMaximum \
    exclusiveMinimum format if items maxItems maxLength maxProperties maximum minItems minLength \
    minProperties minimum multipleOf not oneOf pattern patternProperties prefixItems properties \
    propertyNames required type unevaluatedItems unevaluatedProperties uniqueItems";

pub struct Schema {
    compiled: Schemas,
    root: SchemaIndex,
}

impl Schema {
    pub fn new(schema: Value) -> Result<Self, Fault> {
        let constrains = |key: &String| CONSTRAINTS.split(' ').any(|keyword| keyword == key);
        if (schema.as_object()).is_some_and(|keys| !keys.is_empty() && !keys.keys().any(constrains))
        {
            return Err(Fault::Schema(
                r#"has no keyword of JSON Schema, so any JSON would pass; write one such as {"type": "object", "required": ["name"]}"#.into(),
            ));
        }
        let (mut compiler, mut compiled) = (Compiler::new(), Schemas::new());
        // The default loader opens files. This loader knows no scheme at all.
        compiler.use_loader(Box::new(SchemeUrlLoader::new()));
        compiler.enable_format_assertions();
        compiler.add_resource(ADDRESS, schema).map_err(fault)?;
        let root = compiler.compile(ADDRESS, &mut compiled).map_err(fault)?;
        Ok(Self { compiled, root })
    }

    pub fn check(&self, answer: &Value) -> Result<(), String> {
        (self.compiled.validate(answer, self.root))
            .map_err(|error| format!("does not fit the schema: {}", first_cause(&error)))
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Schema").finish_non_exhaustive()
    }
}

fn fault(error: CompileError) -> Fault {
    Fault::Schema(match error {
        CompileError::ValidationError { src, .. } => format!("is not valid: {}", first_cause(&src)),
        CompileError::LoadUrlError { url, .. } | CompileError::UnsupportedUrlScheme { url } => {
            let url = url.trim_start_matches("case:///");
            format!("refers to {url}, and nothing is fetched; copy that into its $defs")
        }
        error => format!("is not valid: {error:#}").replace(ADDRESS, ""),
    })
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
    cause.chars().take(MAX_SHOWN_CHARS).collect()
}
