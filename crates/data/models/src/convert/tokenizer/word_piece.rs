//! WordPiece tokenizers, as BERT has.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::encoder::add_special_tokens;
use super::json::{self, Pipeline};
use super::vocabulary::{TokenType, Vocabulary};
use super::{ConfigFiles, Error, TOKENIZER, TOKENIZER_CONFIG, section};
use crate::convert::config_files::{ADDED_TOKENS, WORD_LIST};
use crate::convert::sentence_transformers::Input;
use crate::gguf::Metadata;
use crate::tokenizer::{MAX_WORD_CHARS, WORD_START};

#[derive(Deserialize)]
struct Model {
    vocab: HashMap<String, u32>,
}

pub(super) fn read(
    pipeline: &Pipeline,
    configs: &ConfigFiles,
    settings: &Json,
    input: &Input,
    vocabulary: &mut Vocabulary,
) -> Result<Metadata, Error> {
    // The library's class for BERT overrides the normalizer with these settings.
    let is_generic = settings["tokenizer_class"] == "PreTrainedTokenizerFast";
    let setting = |key: &str, own: &str| {
        let given = settings[key].as_bool().filter(|_| !is_generic);
        given.or(pipeline.normalizer[own].as_bool())
    };
    let lowercases = setting("do_lower_case", "lowercase").unwrap_or(true);
    let strips_accents = setting("strip_accents", "strip_accents").unwrap_or(lowercases);
    let model = &pipeline.model;
    let is_usual = pipeline.normalizer["type"] == "BertNormalizer"
        && pipeline.normalizer["clean_text"] != false
        && setting("tokenize_chinese_chars", "handle_chinese_chars") != Some(false)
        && pipeline.pre_tokenizer["type"] == "BertPreTokenizer"
        && model.continuing_subword_prefix.as_deref() == Some("##")
        && model.max_input_chars_per_word == Some(MAX_WORD_CHARS);
    if !is_usual {
        let what = "a WordPiece tokenizer that splits text in another way than BERT's";
        return Err(Error::Unsupported(what.into()));
    }

    let ids = match word_list(configs)?.filter(|_| configs.bytes(TOKENIZER).is_none()) {
        Some(ids) => ids,
        None => json::model::<Model>(configs)?.vocab,
    };
    let unknown = model.unk_token.as_ref().and_then(|text| ids.get(text));
    let unknown = *unknown.ok_or_else(|| Error::invalid(TOKENIZER, "it has no unknown token"))?;
    for (text, id) in ids {
        // The engine marks the pieces that start a word, and not those that continue one.
        let text = match text.strip_prefix("##") {
            Some(rest) if rest.starts_with(WORD_START) => continue,
            Some(rest) if !rest.is_empty() => rest.to_owned(),
            _ => format!("{WORD_START}{text}"),
        };
        vocabulary.set(id, text, TokenType::Normal, 0.0)?;
    }
    add_special_tokens(pipeline, vocabulary)?;
    let entries = [
        ("model", "bert".into()),
        ("pre", "default".into()),
        ("unknown_token_id", unknown.into()),
        (
            "normalizer.lowercase",
            (lowercases || input.do_lower_case).into(),
        ),
        ("normalizer.strip_accents", strips_accents.into()),
    ];
    Ok(section("tokenizer.ggml", entries))
}

/// The `tokenizer.json` that the library makes for a repository that has only `vocab.txt`.
pub(super) fn pipeline_of_word_list(
    configs: &ConfigFiles,
    settings: &Json,
) -> Result<Pipeline, Error> {
    let ids = word_list(configs)?.ok_or_else(|| Error::MissingFile(TOKENIZER.into()))?;
    let class = settings["tokenizer_class"].as_str();
    if let Some(class) = class.filter(|class| !class.starts_with("BertTokenizer")) {
        return Err(Error::Unsupported(format!("the tokenizer {class:?}")));
    }
    let special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"].into_iter();
    let special = special.filter_map(|text| Some((text.to_owned(), *ids.get(text)?, true)));
    let added: HashMap<String, u32> = configs.optional(ADDED_TOKENS)?.unwrap_or_default();
    let added = added
        .into_iter()
        .filter(|(text, _)| !ids.contains_key(text));
    let tokens = special.chain(added.map(|(text, id)| (text, id, false)));
    let tokens =
        tokens.map(|(text, id, special)| json!({"content": text, "id": id, "special": special}));
    let pipeline = json!({
        "added_tokens": Json::from_iter(tokens),
        "normalizer": {"type": "BertNormalizer"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]"], "sep": ["[SEP]"]},
        "model": {
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": MAX_WORD_CHARS,
        },
    });
    Pipeline::deserialize(pipeline).map_err(|cause| Error::invalid(TOKENIZER_CONFIG, cause))
}

fn word_list(configs: &ConfigFiles) -> Result<Option<HashMap<String, u32>>, Error> {
    let numbered = |text: &str| text.lines().map(String::from).zip(0..).collect();
    Ok(configs.text(WORD_LIST)?.map(numbered))
}
