//! The fields at the top of a JSON object, read and replaced without parsing their values.

use std::fmt;

use api::Invalid;
use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

/// The most top-level fields. No API has a tenth as many.
const MAX_FIELDS: usize = 1000;
/// The limit on a field that is parsed into a tree, which takes many times its size.
const MAX_OPTIONS_BYTES: usize = 4 << 10;

/// Replaces some fields of an object with other JSON. Every other field keeps its bytes.
pub fn rewrite(body: &[u8], changes: &[(&str, String)]) -> String {
    let Fields(fields) = Fields::of_checked(body);
    let mut json = String::with_capacity(body.len() + 128);
    let mut add = |name: &str, value: &str| {
        json.push(if json.is_empty() { '{' } else { ',' });
        json.extend([&Value::from(name).to_string(), ":", value]);
    };
    for (name, value) in changes {
        add(name, value);
    }
    for (name, value) in fields {
        if !changes.iter().any(|(changed, _)| *changed == name) {
            add(&name, value.get());
        }
    }
    json + "}"
}

/// An object's fields, in order and unparsed.
pub struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Fields<'a> {
    /// The fields of an object that has been parsed before.
    pub fn of_checked(json: &'a [u8]) -> Self {
        serde_json::from_slice(json).expect("it was parsed when it was read")
    }

    /// A field's JSON. Of two fields with one name the last counts.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        let field = self.0.iter().rfind(|(other, _)| other == name);
        field.map(|(_, value)| value.get())
    }

    pub fn small<T: for<'b> Deserialize<'b>>(
        &self,
        name: &str,
        what: &str,
    ) -> Result<Option<T>, Invalid> {
        let json = Some(self.get(name).unwrap_or("null"));
        json.filter(|json| json.len() <= MAX_OPTIONS_BYTES)
            .and_then(|json| serde_json::from_str(json).ok())
            .ok_or_else(|| Invalid::new(name, format!("must be {what}")))
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            if self.0.len() == MAX_FIELDS {
                return Err(A::Error::custom(format!("it has over {MAX_FIELDS} fields")));
            }
            self.0.push(field);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewrite_keeps_all_else_byte_for_byte() {
        let body = br#"{"model": "a", "seed": 18446744073709551617, "x\"": [1.50, {"b": 1}], "model": "b"}"#;
        assert_eq!(
            rewrite(body, &[("model", r#""c\"""#.into())]),
            r#"{"model":"c\"","seed":18446744073709551617,"x\"":[1.50, {"b": 1}]}"#
        );
    }
}
