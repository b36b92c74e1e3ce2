//! Limits on the size of a JSON schema.

use serde_json::{Map, Value};

use super::{GrammarCost, LONGEST_REPETITION, MAX_TEXT_BYTES};
use crate::Invalid;

// Each of these holds for one schema, with every `$ref` written out.
const MAX_VALUES: usize = 20_000;
const MAX_DEPTH: usize = 64;
const MAX_PROPERTIES: usize = 500;
const MAX_PATTERNS: usize = 100;
const MAX_ALTERNATIVES: usize = 1000;
/// What an alternative that is not a constant counts as.
const OPEN_ALTERNATIVE: usize = 10;

pub fn cost(schema: &Value) -> Result<GrammarCost, Invalid> {
    let mut size = Size {
        root: schema,
        open: vec![schema],
        values: 0,
        patterns: 0,
        cost: GrammarCost::default(),
    };
    size.visit(schema, 0).map(|_| size.cost)
}

/// The repetitions that the `{m,n}` in a pattern stand for, at most.
fn repetitions(text: &str) -> usize {
    let count = |(at, _)| {
        let bounds = text[at + 1..]
            .split(|it: char| !(it.is_ascii_digit() || it.is_whitespace() || it == ','))
            .next()?;
        let most = bounds
            .split(',')
            .filter_map(|it| it.trim().parse::<u128>().ok())
            .max()?;
        // A group may have repetitions of its own, which multiply.
        let is_group = text[..at].trim_end().ends_with([')', '}']);
        usize::try_from(most)
            .ok()
            .filter(|most| !is_group && *most < LONGEST_REPETITION)
            .or(Some(LONGEST_REPETITION))
    };
    text.match_indices('{').filter_map(count).sum()
}

struct Size<'a> {
    root: &'a Value,
    /// The targets of the references that are being followed.
    open: Vec<&'a Value>,
    values: usize,
    patterns: usize,
    cost: GrammarCost,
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
                ("enum", Value::Array(items)) => self.visit(value, depth + 1)?.max(items.len()),
                ("anyOf" | "oneOf", Value::Array(items)) => {
                    let mut weigh = |item: &'a Value| {
                        let is_constant = item.get("const").or(item.get("enum")).is_some();
                        Ok(self.visit(item, depth + 1)?.max(if is_constant {
                            1
                        } else {
                            OPEN_ALTERNATIVE
                        }))
                    };
                    items.iter().map(&mut weigh).sum::<Result<_, Invalid>>()?
                }
                ("type", Value::Array(types)) => {
                    // llama-server copies the rest of the schema for each.
                    limit(types.len(), 7, "types in one list")?;
                    if (1..types.len()).any(|at| types[..at].contains(&types[at])) {
                        return Err(Invalid::new("", "has a type twice in one list"));
                    }
                    1
                }
                ("$ref", Value::String(reference)) => self.follow(reference, depth)?,
                (name, Value::String(_)) if depth > 0 && self.moves_references(name) => {
                    self.cost.is_unbounded = true;
                    1
                }
                _ => self.visit(value, depth + 1)?,
            };
            match (name.as_str(), value) {
                ("pattern", Value::String(pattern)) => {
                    limit(pattern.len(), MAX_TEXT_BYTES, "bytes in a pattern")?;
                    self.patterns += 1;
                    self.cost.repetitions += repetitions(pattern);
                }
                ("patternProperties", Value::Object(patterns)) => self.patterns += patterns.len(),
                ("minLength" | "maxLength" | "minItems" | "maxItems", Value::Number(bound)) => {
                    let bound = bound.as_u64().and_then(|it| it.try_into().ok());
                    self.cost.repetitions += bound.unwrap_or(0).min(LONGEST_REPETITION);
                }
                _ => {}
            }
            most = alternatives.max(most);
        }
        limit(self.patterns, MAX_PATTERNS, "patterns")?;
        limit(
            most,
            MAX_ALTERNATIVES,
            "alternatives in one place, where any but a constant counts as 10",
        )?;
        Ok(most)
    }

    /// Whether a keyword makes references lead elsewhere than [`follow`](Self::follow) takes them.
    fn moves_references(&self, keyword: &str) -> bool {
        let is_draft_4 = || {
            self.root["$schema"]
                .as_str()
                .is_some_and(|it| it.contains("draft-04"))
        };
        matches!(keyword, "$dynamicRef" | "$recursiveRef" | "$id")
            || (keyword == "id" && is_draft_4())
    }

    fn follow(&mut self, reference: &str, depth: usize) -> Result<usize, Invalid> {
        limit(reference.len(), MAX_TEXT_BYTES, "bytes in a reference")?;
        // A validator decodes these, and llama-server does not.
        self.cost.is_unbounded |= reference.contains(['~', '%']);
        let target = self.resolve(reference)?;
        let is_new = |target: &&Value| !self.open.iter().any(|it| std::ptr::eq(*it, *target));
        let Some(target) = target.filter(is_new) else {
            self.cost.is_unbounded = true;
            return Ok(1);
        };
        self.open.push(target);
        let alternatives = self.visit(target, depth + 1);
        self.open.pop();
        alternatives
    }

    /// Where llama-server finds a reference's target.
    fn resolve(&self, reference: &str) -> Result<Option<&'a Value>, Invalid> {
        let mut names = reference.split('/');
        let root = (names.next() == Some("#")).then_some(self.root);
        names.try_fold(root, |parent, name| match parent {
            Some(Value::Array(items)) => {
                let odd =
                    |_| Invalid::new("", "has a $ref into a list whose index is not a number");
                Ok(items.get(name.parse::<usize>().map_err(odd)?))
            }
            _ => Ok(parent.and_then(|it| it.get(name))),
        })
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
        assert_eq!(
            GrammarCost::of_schema(&doubling("anyOf", 5)),
            Ok(GrammarCost::default())
        );
        let refusal = |schema| GrammarCost::of_schema(&schema).unwrap_err().to_string();
        assert!(refusal(doubling("allOf", 16)).contains("20000 values"));
        assert!(refusal(doubling("anyOf", 7)).contains("1000 alternatives"));
    }

    #[test]
    fn references_are_followed_as_llama_server_follows_them() {
        let text = doubling("anyOf", 7).to_string().replace("$defs", "a~0");
        let escaped = serde_json::from_str(&text).unwrap();
        assert!(
            cost(&escaped)
                .unwrap_err()
                .to_string()
                .contains("1000 alternatives")
        );
        let odd = json!({"list": [{}], "$ref": "#/list/0th"});
        assert!(cost(&odd).unwrap_err().to_string().contains("not a number"));
    }

    #[test]
    fn a_recursive_schema_is_allowed_but_has_no_bound() {
        let node = json!({"properties": {"next": {"$ref": "#/$defs/node"}}});
        let schema = json!({"$defs": {"node": node}, "$ref": "#/$defs/node"});
        assert!(GrammarCost::of_schema(&schema).unwrap().is_unbounded);
    }

    #[test]
    fn repetitions_are_counted_in_patterns_and_bounds() {
        assert_eq!(
            repetitions(r"\{[a-z]{ 2, 30 }b{4}(c{9}){2}\}"),
            30 + 4 + 9 + 2000
        );
        let schema = json!({"items": {"pattern": "^a{5}$", "maxLength": 524_288}, "minItems": 1});
        assert_eq!(
            GrammarCost::of_schema(&schema).unwrap().repetitions,
            5 + 2000 + 1
        );
    }
}
