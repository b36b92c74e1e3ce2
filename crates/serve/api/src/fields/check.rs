//! Checks a request against the table, and leaves only what is honoured in it.

use serde_json::{Map, Value};

use super::{Field, Kind, Object, Outcome};
use crate::Invalid;
use crate::grammar::GrammarCost;

const MAX_KEY_BYTES: usize = 64;

/// Checks `value`, and removes its nulls and the fields that have no bearing.
pub fn check(object: &Object, value: &mut Value) -> Result<(), Invalid> {
    Kind::Object(*object).check(value)
}

impl Object {
    fn check(&self, map: &mut Map<String, Value>) -> Result<(), Invalid> {
        let mut given = std::mem::take(map);
        given.retain(|_, value| !value.is_null());
        let shared = self.groups.iter().flat_map(|group| group.fields);
        for field in self.fields.iter().chain(shared) {
            for name in field.names.split_whitespace() {
                let kept = field.check(given.swap_remove(name));
                let kept = kept.map_err(|invalid| invalid.inside(name))?;
                map.extend(kept.map(|value| (name.into(), value)));
            }
        }
        if self.is_open {
            map.extend(given);
        }
        Ok(())
    }
}

impl Field {
    /// Returns the value, if it is honoured.
    fn check(&self, value: Option<Value>) -> Result<Option<Value>, Invalid> {
        match (value, self.outcome) {
            (None, _) if self.is_required => Err(Invalid::new("", "is required")),
            (None, _) | (_, Outcome::NoBearing) => Ok(None),
            (Some(mut value), Outcome::Honoured(kind)) => {
                kind.check(&mut value).map(|()| Some(value))
            }
            (Some(value), Outcome::Refused(allowed)) => {
                let json = value.to_string();
                let is_idle = allowed.split(' ').chain(["[]", "{}"]).any(|it| it == json);
                let refusal = || Invalid::new("", format!("is not supported: {}", self.note));
                is_idle.then_some(None).ok_or_else(refusal)
            }
        }
    }
}

impl Kind {
    fn check(&self, value: &mut Value) -> Result<(), Invalid> {
        let wrong = || Invalid::new("", format!("must be {self}"));
        let ensure = |holds: bool| holds.then_some(()).ok_or_else(wrong);
        if !self.has_type_of(value) {
            return Err(wrong());
        }
        match (*self, value) {
            (Self::Integer(least, most), value) => {
                // Some clients write every number with a fraction.
                let digits = || value.to_string().strip_suffix(".0")?.parse().ok();
                let number = value.as_i64().or_else(digits).ok_or_else(wrong)?;
                *value = number.into();
                ensure((least..=most).contains(&number))
            }
            (Self::Number(least, most), value) => ensure(
                value
                    .as_f64()
                    .is_some_and(|it| (least..=most).contains(&it)),
            ),
            (Self::Text(Some(most)), Value::String(text)) => ensure(text.len() <= most),
            (Self::Word(words), Value::String(text)) => ensure(has_word(words, text)),
            (Self::List(kind, most), Value::Array(items)) => {
                ensure(items.len() <= most)?;
                let mut items = items.iter_mut().enumerate();
                items.try_for_each(|(index, item)| kind.check(item).map_err(|it| it.at(index)))
            }
            (Self::Map(kind, most), Value::Object(map)) => {
                map.retain(|_, value| !value.is_null());
                ensure(map.len() <= most)?;
                if map.keys().any(|key| key.len() > MAX_KEY_BYTES) {
                    let reason = format!("has a key of over {MAX_KEY_BYTES} bytes");
                    return Err(Invalid::new("", reason));
                }
                (map.values_mut()).try_for_each(|it| kind.check(it).map_err(|it| it.inside("*")))
            }
            (Self::Json(most), value) => ensure(value.to_string().len() <= most),
            (Self::Schema, value) => GrammarCost::of_schema(value).map(drop),
            (Self::Object(object), Value::Object(map)) => object.check(map),
            (Self::Tagged(variants), Value::Object(map)) => {
                let variant = choose(variants, map).map_err(|it| it.inside("type"))?;
                variant.check(map)?;
                map.insert("type".into(), variant.types.split(' ').next().into());
                Ok(())
            }
            (Self::Either(kinds), value) => {
                let kind = kinds.iter().find(|kind| kind.has_type_of(value));
                kind.ok_or_else(wrong)?.check(value)
            }
            _ => Ok(()),
        }
    }

    fn has_type_of(&self, value: &Value) -> bool {
        match self {
            Self::Bool => value.is_boolean(),
            Self::Integer(..) | Self::Number(..) => value.is_number(),
            Self::Text(_) | Self::Word(_) => value.is_string(),
            Self::List(..) => value.is_array(),
            Self::Either(kinds) => kinds.iter().any(|kind| kind.has_type_of(value)),
            _ => value.is_object(),
        }
    }
}

fn choose<'a>(variants: &'a [Object], map: &Map<String, Value>) -> Result<&'a Object, Invalid> {
    let given = map.get("type").filter(|it| !it.is_null());
    let name = given.and_then(Value::as_str);
    let is_it = |variant: &&Object| match given {
        Some(_) => name.is_some_and(|name| has_word(variant.types, name)),
        None => variant.is_default,
    };
    variants.iter().find(is_it).ok_or_else(|| {
        let known = variants.iter().flat_map(|it| it.types.split(' '));
        let known = Vec::from_iter(known).join(", ");
        // Anything but an identifier might be a misplaced prompt.
        let is_identifier = |name: &&str| {
            name.len() <= 64
                && name
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || it == b'_')
        };
        match name.filter(is_identifier) {
            Some(name) => {
                Invalid::new("", format!("{name:?} is not supported; use one of {known}"))
            }
            None => Invalid::new("", format!("must be one of {known}")),
        }
    })
}

fn has_word(words: &str, word: &str) -> bool {
    words.split(' ').any(|it| it == word)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Endpoint, fields};

    fn chat(mut body: Value) -> Result<Value, String> {
        let checked = check(fields::of(Endpoint::Chat), &mut body);
        checked
            .map(|()| body)
            .map_err(|invalid| invalid.to_string())
    }

    #[test]
    fn only_what_is_honoured_is_left() {
        let body = json!({
            "messages": [{"role": "user", "content": "Hi", "name": null, "mood": "glad"}],
            "max_tokens": 5.0, "user": 7, "prompt": ["", ""], "modalities": ["text"], "seed": null,
        });
        let left = json!({"messages": [{"role": "user", "content": "Hi", "mood": "glad"}], "max_tokens": 5});
        assert_eq!(chat(body), Ok(left));
    }

    #[test]
    fn a_fault_is_named_by_its_path() {
        let part = |part| json!({"messages": [{"role": "user", "content": [part]}]});
        for (body, start) in [
            (json!([]), "the body must be an object"),
            (json!({"messages": [{}]}), "messages[0].role is required"),
            (
                json!({"messages": [], "n": 1.5}),
                "n must be a whole number",
            ),
            (
                json!({"messages": [], "audio": true}),
                "audio is not supported",
            ),
            (
                part(json!({"type": "file"})),
                "messages[0].content[0].type \"file\" is not",
            ),
            (
                part(json!({"type": "my secret"})),
                "messages[0].content[0].type must be one",
            ),
        ] {
            let message = chat(body).unwrap_err();
            assert!(message.starts_with(start), "{message}");
        }
    }
}
