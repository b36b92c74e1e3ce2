//! Limits on schemas and grammars. llama-server writes each repetition out as rules, and tries every
//! alternative on every word of the vocabulary, while all of its slots wait.

use serde_json::{Map, Value};

use crate::Invalid;

// Each of these holds for one schema, with every `$ref` written out.
const MAX_VALUES: usize = 20_000;
const MAX_DEPTH: usize = 64;
const MAX_PROPERTIES: usize = 500;
const MAX_PATTERNS: usize = 100;
const MAX_TEXT_BYTES: usize = 2048;
const MAX_ALTERNATIVES: usize = 1000;
/// What an alternative that is not a constant counts as.
const OPEN_ALTERNATIVE: usize = 10;

/// The most repetitions in all the schemas and the grammar of a request.
const MAX_REPETITIONS: usize = 250_000;
/// The most times that llama-server writes one repetition out.
const LONGEST_REPETITION: usize = 2000;

/// What a request's schemas and grammar cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct GrammarCost {
    repetitions: usize,
    /// Whether their size does not bound their time: one is in GBNF, or is recursive. If that is also
    /// ambiguous, each token may take twice as long as the one before it.
    pub is_unbounded: bool,
}

impl GrammarCost {
    /// Fails if the schema is past a limit.
    pub fn of_schema(schema: &Value) -> Result<Self, Invalid> {
        let mut size = Size {
            root: schema,
            open: vec![schema],
            values: 0,
            patterns: 0,
            cost: Self::default(),
        };
        size.visit(schema, 0).map(|_| size.cost)
    }

    pub fn of_gbnf(grammar: &str) -> Self {
        Self {
            repetitions: repetitions(grammar),
            is_unbounded: true,
        }
    }

    /// Adds the cost of the request's `field`. Fails if the sum is past the limit.
    pub fn add(&mut self, field: &str, other: Self) -> Result<(), Invalid> {
        self.repetitions += other.repetitions;
        self.is_unbounded |= other.is_unbounded;
        let reason = || {
            format!(
                "takes the request past {MAX_REPETITIONS} repetitions, which are the sum of all bounds on lengths"
            )
        };
        (self.repetitions <= MAX_REPETITIONS)
            .then_some(())
            .ok_or_else(|| Invalid::new(field, reason()))
    }
}

/// The repetitions that the `{m,n}` in a grammar or a pattern stand for, at most.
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
        let target = reference
            .strip_prefix('#')
            .and_then(|it| self.root.pointer(it));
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
    fn a_recursive_schema_is_allowed_but_has_no_bound() {
        let node = json!({"properties": {"next": {"$ref": "#/$defs/node"}}});
        let schema = json!({"$defs": {"node": node}, "$ref": "#/$defs/node"});
        assert!(GrammarCost::of_schema(&schema).unwrap().is_unbounded);
    }

    #[test]
    fn repetitions_are_counted_in_grammars_patterns_and_bounds() {
        assert_eq!(
            repetitions(r#"root ::= "{" [a-z]{ 2, 30 } "b"{4} ("c"{9}){2} "}""#),
            30 + 4 + 9 + 2000
        );
        let schema = json!({"items": {"pattern": "^a{5}$", "maxLength": 524_288}, "minItems": 1});
        assert_eq!(
            GrammarCost::of_schema(&schema).unwrap().repetitions,
            5 + 2000 + 1
        );
    }
}
