//! A case's JSON Schema.

use api::Schema;
use serde_json::Value;

use crate::Fault;

/// The keywords that constrain. A schema with none of them at its top level accepts every answer.
const CONSTRAINTS: &str = "$ref $dynamicRef $recursiveRef additionalProperties allOf anyOf const \
    contains dependencies dependentRequired dependentSchemas enum exclusiveMaximum \
    exclusiveMinimum format if items maxItems maxLength maxProperties maximum minItems minLength \
    minProperties minimum multipleOf not oneOf pattern patternProperties prefixItems properties \
    propertyNames required type unevaluatedItems unevaluatedProperties uniqueItems";

/// Compiles a schema, unless it would let every answer pass.
pub fn compile(schema: Value) -> Result<Schema, Fault> {
    let constrains = |key: &String| CONSTRAINTS.split(' ').any(|keyword| keyword == key);
    if (schema.as_object()).is_some_and(|keys| !keys.is_empty() && !keys.keys().any(constrains)) {
        return Err(Fault::Schema(
            r#"has no keyword of JSON Schema, so any JSON would pass; write one such as {"type": "object", "required": ["name"]}"#.into(),
        ));
    }
    Schema::new(schema).map_err(Fault::Schema)
}
