//! `tokenizer.json`, the format of the tokenizers library.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::{ConfigFiles, Error, TOKENIZER};

/// All of `tokenizer.json` except the vocabulary, whose form depends on the model's type.
#[derive(Deserialize)]
pub(super) struct Pipeline {
    #[serde(default)]
    pub(super) added_tokens: Vec<AddedToken>,
    #[serde(default)]
    pub(super) normalizer: Json,
    #[serde(default)]
    pub(super) pre_tokenizer: Json,
    #[serde(default)]
    pub(super) post_processor: Json,
    pub(super) model: Options,
}

#[derive(Deserialize)]
pub(super) struct AddedToken {
    pub(super) id: u32,
    pub(super) content: String,
    #[serde(default)]
    pub(super) special: bool,
}

#[derive(Deserialize)]
pub(super) struct Options {
    r#type: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    pub(super) ignore_merges: bool,
    pub(super) continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    pub(super) max_input_chars_per_word: Option<usize>,
    pub(super) unk_token: Option<String>,
    pub(super) unk_id: Option<u32>,
}

#[derive(Deserialize)]
pub(super) struct Bpe {
    pub(super) vocab: HashMap<String, u32>,
    pub(super) merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Merge {
    Joined(String),
    Pair(String, String),
}

impl Pipeline {
    /// The model's type. Old files name none, and are told by their other fields.
    pub(super) fn kind(&self) -> &str {
        match &self.model.r#type {
            Some(kind) => kind,
            None if self.model.unk_id.is_some() => "Unigram",
            None if self.model.max_input_chars_per_word.is_some() => "WordPiece",
            None => "BPE",
        }
    }

    pub(super) fn check_bpe(&self) -> Result<(), Error> {
        let model = &self.model;
        let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        let what = match self.kind() {
            "BPE" if affixes.into_iter().flatten().all(String::is_empty) => return Ok(()),
            "BPE" => "a tokenizer that marks the ends of words".to_owned(),
            other => format!("a tokenizer of the type {other:?}"),
        };
        Err(Error::Unsupported(what))
    }

    /// Whether the tokenizer merges characters, and falls back to bytes only for unknown ones.
    pub(super) fn is_sentencepiece(&self) -> bool {
        self.model.byte_fallback
    }

    pub(super) fn normalizes_to_nfc(&self) -> Result<bool, Error> {
        let parts = flatten(&self.normalizer, "normalizers");
        match parts.iter().find(|part| part["type"] != "NFC") {
            Some(other) => Err(Error::Unsupported(format!(
                "the normalizer {}",
                other["type"]
            ))),
            None => Ok(!parts.is_empty()),
        }
    }
}

/// The `model` of `tokenizer.json`, as a type that has its vocabulary.
pub(super) fn model<T: DeserializeOwned>(configs: &ConfigFiles) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct File<T> {
        model: T,
    }
    configs.required(TOKENIZER).map(|File { model }| model)
}

impl Merge {
    /// The two parts, with a space between them.
    pub(super) fn into_text(self) -> String {
        match self {
            Self::Joined(text) => text,
            Self::Pair(left, right) => format!("{left} {right}"),
        }
    }
}

/// The parts of a tokenizer's stage, which is absent, one part, or a sequence under `key`.
pub(super) fn flatten<'a>(stage: &'a Json, key: &str) -> Vec<&'a Json> {
    match stage[key].as_array() {
        Some(parts) => parts.iter().flat_map(|part| flatten(part, key)).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}
