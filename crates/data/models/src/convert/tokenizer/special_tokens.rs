//! The special tokens that begin and end a text, and the chat template.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::Value as Json;

use super::json::flatten;
use super::{ConfigFiles, Error, TOKENIZER_CONFIG, section};
use crate::convert::config::{Config, TokenIds};
use crate::convert::config_files::{CHAT_TEMPLATE, GENERATION_CONFIG};
use crate::gguf::Metadata;

/// The keys of the engine's stop tokens, besides the ones that it recognises by their text.
const STOP_KEYS: [&str; 3] = ["eos_token_id", "eot_token_id", "eom_token_id"];

pub(super) fn metadata(
    configs: &ConfigFiles,
    config: &Config,
    settings: &Json,
    bos_eos: &BosEos,
    tokens: &[String],
) -> Result<Metadata, Error> {
    let generation: TokenIds = configs.optional(GENERATION_CONFIG)?.unwrap_or_default();
    let id_of = |text: &str| {
        (0..)
            .zip(tokens)
            .find_map(|(id, t)| (t == text).then_some(id))
    };
    // A setting is the token's text, or an object that holds it.
    let named = |key: &str| {
        id_of(
            settings[key]
                .as_str()
                .or(settings[key]["content"].as_str())?,
        )
    };
    let numbered = |json| ids(json).filter(|&id| (id as usize) < tokens.len());

    let mut stops: Vec<u32> = Vec::new();
    stops.extend(bos_eos.last.and_then(id_of));
    stops.extend(named("eos_token"));
    stops.extend(numbered(&generation.eos_token_id));
    stops.extend(numbered(&config.token_ids.eos_token_id));
    let mut seen = HashSet::new();
    stops.retain(|&id| seen.insert(id));
    let Some(&eos) = stops.first() else {
        return Err(Error::invalid(
            TOKENIZER_CONFIG,
            "it names no token that ends a text",
        ));
    };
    // Without a value, the engine would give this role to an arbitrary token.
    let bos = bos_eos
        .first
        .and_then(id_of)
        .or_else(|| named("bos_token"))
        .or_else(|| numbered(&config.token_ids.bos_token_id).next())
        .unwrap_or(eos);

    let mut entries = vec![
        ("bos_token_id", bos.into()),
        ("add_bos_token", bos_eos.add_bos.into()),
        ("add_eos_token", bos_eos.add_eos.into()),
    ];
    entries.extend(STOP_KEYS.into_iter().zip(stops.into_iter().map(Into::into)));
    entries.extend(named("unk_token").map(|id| ("unknown_token_id", id.into())));
    entries.extend(named("pad_token").map(|id| ("padding_token_id", id.into())));

    let mut metadata = section("tokenizer.ggml", entries);
    metadata.extend(chat_templates(configs, settings)?);
    Ok(metadata)
}

/// The ids in a setting that is one id or a list of them.
fn ids(setting: &Json) -> impl Iterator<Item = u32> {
    let list = setting
        .as_array()
        .map_or(std::slice::from_ref(setting), Vec::as_slice);
    list.iter().filter_map(|id| u32::deserialize(id).ok())
}

/// The BOS and EOS tokens that the tokenizer puts around every text.
pub(super) struct BosEos<'a> {
    add_bos: bool,
    add_eos: bool,
    first: Option<&'a str>,
    last: Option<&'a str>,
}

impl<'a> BosEos<'a> {
    /// Reads the template in `tokenizer.json`, or without one, `tokenizer_config.json`.
    pub(super) fn read(
        post_processor: Option<&'a Json>,
        settings: &Json,
        bos_by_default: bool,
    ) -> Result<Self, Error> {
        let unsupported = || Error::Unsupported("an unknown tokenizer post-processor".into());
        let mut parts = post_processor.map_or(Vec::new(), |stage| flatten(stage, "processors"));
        // `ByteLevel` changes only the offsets of tokens.
        parts.retain(|part| part["type"] != "ByteLevel");
        let template = match parts[..] {
            [] => {
                return Ok(Self {
                    add_bos: settings["add_bos_token"]
                        .as_bool()
                        .unwrap_or(bos_by_default),
                    add_eos: settings["add_eos_token"] == true,
                    first: None,
                    last: None,
                });
            }
            [part] => part["single"].as_array().ok_or_else(unsupported)?,
            _ => return Err(unsupported()),
        };
        // `None` stands for the text itself.
        let pieces: Vec<_> = template
            .iter()
            .map(|piece| piece["SpecialToken"]["id"].as_str())
            .collect();
        let (first, last) = match pieces[..] {
            [None] => (None, None),
            [first @ Some(_), None] => (first, None),
            [None, last @ Some(_)] => (None, last),
            [first @ Some(_), None, last @ Some(_)] => (first, last),
            _ => return Err(unsupported()),
        };
        Ok(Self {
            add_bos: first.is_some(),
            add_eos: last.is_some(),
            first,
            last,
        })
    }
}

/// The default template, and the tool-use template if any. A base model has neither.
fn chat_templates(configs: &ConfigFiles, settings: &Json) -> Result<Metadata, Error> {
    let setting = &settings["chat_template"];
    let listed = |name: &str| {
        let entry = setting
            .as_array()?
            .iter()
            .find(|entry| entry["name"] == name)?;
        entry["template"].as_str()
    };
    let file = configs.text(CHAT_TEMPLATE)?;
    let templates = [
        (
            "chat_template",
            file.or(setting.as_str()).or(listed("default")),
        ),
        ("chat_template.tool_use", listed("tool_use")),
    ];
    let present = templates
        .into_iter()
        .filter_map(|(key, text)| Some((key, text?.into())));
    Ok(section("tokenizer", present))
}
