//! A request's text, in about the order in which a chat template lays it out, for the prompt cache to match.
//!
//! The walk builds no tree. It leaves out how the text is wrapped, which differs between APIs and between
//! one turn and the next.

use std::fmt;

use prompts::Fingerprint;
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::fields::Fields;

pub fn fingerprint(fields: &Fields<'_>) -> Fingerprint {
    let mut fingerprint = Fingerprint::default();
    let mut add = |json: Option<&str>| {
        let visitor = TextVisitor {
            to: &mut fingerprint,
            is_opaque: false,
        };
        // What cannot be read is left out, and costs at worst a miss.
        drop(visitor.deserialize(&mut serde_json::Deserializer::from_str(
            json.unwrap_or("null"),
        )));
    };
    let mut turns = ["messages", "input"]
        .into_iter()
        .filter_map(|name| fields.get(name));
    let turns = turns.next();
    let opening = turns.and_then(system_turn);
    // Agents that share their tools differ by their system prompts, so those must come first.
    [
        fields.get("system"),
        fields.get("instructions"),
        opening,
        fields.get("tools"),
    ]
    .into_iter()
    .for_each(&mut add);
    match (turns, opening) {
        (Some(turns), Some(opening)) => add(Some(&format!("[null{}", after(turns, opening)))),
        _ => add(turns.or(fields.get("prompt"))),
    }
    fingerprint
}

/// The first of a list of turns, if it is a system prompt.
fn system_turn(turns: &str) -> Option<&str> {
    #[derive(Deserialize)]
    struct Turn {
        role: String,
    }
    let inside = turns.strip_prefix('[')?;
    let first = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(inside)).ok()?;
    let Turn { role } = serde_json::from_str(first.get()).ok()?;
    matches!(role.as_str(), "system" | "developer").then_some(first.get())
}

/// What follows `part`, which is a slice of `whole`.
fn after<'a>(whole: &'a str, part: &str) -> &'a str {
    &whole[part.as_ptr().addr() - whole.as_ptr().addr() + part.len()..]
}

struct TextVisitor<'a> {
    to: &'a mut Fingerprint,
    /// Whether strings here are encoded media.
    is_opaque: bool,
}

impl TextVisitor<'_> {
    fn inner(&mut self, is_opaque: bool) -> TextVisitor<'_> {
        TextVisitor {
            to: self.to,
            is_opaque,
        }
    }
}

impl<'de> DeserializeSeed<'de> for TextVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for TextVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        match self.is_opaque {
            true => self.to.push_opaque(text.as_bytes()),
            false => self.to.push(text.as_bytes()),
        }
        Ok(())
    }

    /// A prompt may be a list of tokens.
    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        self.to.push_opaque(&number.to_le_bytes());
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items
            .next_element_seed(self.inner(self.is_opaque))?
            .is_some()
        {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            match name.as_str() {
                "role" | "type" | "cache_control" => drop(fields.next_value::<IgnoredAny>()?),
                "url" | "data" | "image_url" | "multimodal_data" => {
                    fields.next_value_seed(self.inner(true))?
                }
                _ => fields.next_value_seed(self.inner(false))?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn of(body: Value) -> Fingerprint {
        fingerprint(&serde_json::from_str(&serde_json::to_string_pretty(&body).unwrap()).unwrap())
    }

    #[test]
    fn the_system_prompt_comes_first_in_every_api() {
        let tools = json!([{"type": "function", "name": " add"}]);
        let user = json!({"role": "user", "content": " Hi"});
        let marked = json!([{"type": "text", "text": "Be brief", "cache_control": {"ttl": "1h"}}]);
        for body in [
            json!({"tools": tools, "messages": [{"role": "system", "content": "Be brief"}, user]}),
            json!({"messages": [user], "tools": tools, "system": marked}),
            json!({"input": " Hi", "tools": tools, "instructions": "Be brief"}),
            json!({"prompt": "Be brief add Hi"}),
        ] {
            assert_eq!(of(body), Fingerprint::of("Be brief add Hi"));
        }
    }
}
