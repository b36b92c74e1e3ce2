//! A repository's configuration and tokenizer files, which describe its weights.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use super::Error;

pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const MODULES: &str = "modules.json";
pub(super) const POOLING: &str = "1_Pooling/config.json";
pub(super) const PROMPTS: &str = "config_sentence_transformers.json";
pub(super) const SENTENCE_CONFIG: &str = "sentence_bert_config.json";
pub(super) const SENTENCEPIECE: &str = "tokenizer.model";
pub(super) const SHARD_INDEX: &str = "model.safetensors.index.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const WORD_LIST: &str = "vocab.txt";

const ALL: [&str; 13] = [
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    MODULES,
    POOLING,
    PROMPTS,
    SENTENCE_CONFIG,
    SENTENCEPIECE,
    SHARD_INDEX,
    TOKENIZER,
    TOKENIZER_CONFIG,
    WORD_LIST,
];

/// The contents of the config files that a repository has, by name.
#[derive(Debug)]
pub(crate) struct ConfigFiles(BTreeMap<&'static str, Vec<u8>>);

impl ConfigFiles {
    /// Reads every config file with `read`, which returns `None` for an absent file.
    pub(crate) fn gather<E>(read: impl Fn(&str) -> Result<Option<Vec<u8>>, E>) -> Result<Self, E> {
        let mut configs = BTreeMap::new();
        for name in ALL {
            configs.extend(read(name)?.map(|bytes| (name, bytes)));
        }
        Ok(Self(configs))
    }

    pub(super) fn bytes(&self, file: &str) -> Option<&[u8]> {
        self.0.get(file).map(Vec::as_slice)
    }

    pub(super) fn text(&self, file: &str) -> Result<Option<&str>, Error> {
        let text = self.bytes(file).map(str::from_utf8).transpose();
        let text = text.map_err(|cause| Error::invalid(file, cause))?;
        Ok(text.map(|text| text.trim_start_matches('\u{feff}')))
    }

    pub(super) fn optional<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>, Error> {
        let parsed = self.text(file)?.map(serde_json::from_str).transpose();
        parsed.map_err(|cause| Error::invalid(file, cause))
    }

    pub(super) fn required<T: DeserializeOwned>(&self, file: &str) -> Result<T, Error> {
        self.optional(file)?
            .ok_or_else(|| Error::MissingFile(file.to_owned()))
    }
}
