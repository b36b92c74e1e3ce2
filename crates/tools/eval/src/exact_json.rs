//! JSON that is equal where it means the same: whatever the order of keys and the spelling of numbers.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::number::Number;
use crate::text::canonical;

#[derive(Debug, PartialEq, Eq)]
pub enum ExactJson {
    Number(Number),
    Text(String),
    List(Vec<Self>),
    Object(BTreeMap<String, Self>),
    /// `true`, `false` or `null`.
    Word(String),
}

impl ExactJson {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        // This limits the depth, which raw values do not.
        serde_json::from_str::<Value>(json)?;
        Self::of(serde_json::from_str(json)?)
    }

    fn of(raw: &RawValue) -> serde_json::Result<Self> {
        let json = raw.get();
        Ok(match json.as_bytes() {
            [b'"', ..] => Self::Text(canonical(&serde_json::from_str::<String>(json)?)),
            [b'[', ..] => {
                let items: Vec<&RawValue> = serde_json::from_str(json)?;
                Self::List(items.into_iter().map(Self::of).collect::<Result<_, _>>()?)
            }
            [b'{', ..] => {
                let pairs: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
                let pairs = (pairs.into_iter()).map(|(key, raw)| Ok((key, Self::of(raw)?)));
                Self::Object(pairs.collect::<serde_json::Result<_>>()?)
            }
            _ => Number::parse(json).map_or_else(|| Self::Word(json.into()), Self::Number),
        })
    }
}
