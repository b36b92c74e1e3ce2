//! SentencePiece tokenizers, as Llama 2 and most Mistrals have.

use std::collections::{BTreeMap, HashMap};

use super::json::{self, Bpe, Pipeline, flatten};
use super::protobuf::{Field, fields};
use super::vocabulary::TokenType::{self, Byte, Control, Normal, Unknown, Unused};
use super::vocabulary::Vocabulary;
use super::{ConfigFiles, Error, SENTENCEPIECE, section};
use crate::convert::config_files::ADDED_TOKENS;
use crate::gguf::Metadata;

/// The limit on `tokenizer.model`, which takes many times its size in memory. A million tokens fit.
const MAX_MODEL_BYTES: usize = 16 << 20;

/// Field numbers in `sentencepiece_model.proto`.
mod number {
    pub const PIECES: u64 = 1;
    pub const TRAINER: u64 = 2;
    pub const NORMALIZER: u64 = 3;

    pub const PIECE_TEXT: u64 = 1;
    pub const PIECE_SCORE: u64 = 2;
    pub const PIECE_TYPE: u64 = 3;
    pub const TRAINER_MODEL_TYPE: u64 = 3;
    pub const NORMALIZER_ADDS_PREFIX: u64 = 3;
}
const MODEL_TYPE_BPE: u64 = 2;

/// Reads the tokenizer from `tokenizer.model`, which is the original.
pub(super) fn from_model(
    file: &[u8],
    pipeline: Option<&Pipeline>,
    configs: &ConfigFiles,
    vocabulary: &mut Vocabulary,
) -> Result<Metadata, Error> {
    let invalid = || {
        Error::invalid(
            SENTENCEPIECE,
            "it is not a SentencePiece model of up to 16 MiB",
        )
    };
    let file = Some(file).filter(|file| file.len() <= MAX_MODEL_BYTES);
    let (mut id, mut model_type, mut adds_prefix) = (0, None, None);
    for field in file.and_then(fields).ok_or_else(invalid)? {
        match field {
            (number::PIECES, Field::Bytes(message)) => {
                let (text, kind, score) = piece(message).ok_or_else(invalid)?;
                vocabulary.set(id, text, kind, score)?;
                id += 1;
            }
            (number::TRAINER, Field::Bytes(message)) => {
                model_type = integer(message, number::TRAINER_MODEL_TYPE);
            }
            (number::NORMALIZER, Field::Bytes(message)) => {
                adds_prefix = integer(message, number::NORMALIZER_ADDS_PREFIX);
            }
            _ => {}
        }
    }
    // The engine only merges pairs, and would split text differently from a unigram model.
    if model_type != Some(MODEL_TYPE_BPE) {
        let what = "a SentencePiece tokenizer that is not BPE";
        return Err(Error::Unsupported(what.into()));
    }

    let added: BTreeMap<String, u32> = configs.optional(ADDED_TOKENS)?.unwrap_or_default();
    let listed = pipeline.into_iter().flat_map(|it| &it.added_tokens);
    let listed = listed.map(|token| (token.id, &token.content, token.special));
    for (id, text, special) in listed.chain(added.iter().map(|(text, &id)| (id, text, false))) {
        if vocabulary.is_free(id) {
            vocabulary.add(id, text, special);
        }
    }
    Ok(metadata(adds_prefix != Some(0)))
}

/// Reads the tokenizer from `tokenizer.json` alone, which has no scores but lists merges by rank.
pub(super) fn from_json(
    pipeline: &Pipeline,
    configs: &ConfigFiles,
    vocabulary: &mut Vocabulary,
) -> Result<Metadata, Error> {
    let Bpe { vocab, merges } = json::model(configs)?;
    let mut scores = HashMap::new();
    for (rank, merge) in merges.into_iter().enumerate() {
        let text = merge.into_text().replacen(' ', "", 1);
        scores.entry(text).or_insert(-(rank as f32));
    }
    for (text, id) in vocab {
        let is_byte =
            text.len() == "<0xFF>".len() && text.starts_with("<0x") && text.ends_with('>');
        let kind = if is_byte { Byte } else { Normal };
        let score = scores.get(&text).copied().unwrap_or(-1e9);
        vocabulary.set(id, text, kind, score)?;
    }
    for token in &pipeline.added_tokens {
        vocabulary.add(token.id, &token.content, token.special);
    }

    let mut steps = flatten(&pipeline.normalizer, "normalizers");
    steps.extend(flatten(&pipeline.pre_tokenizer, "pretokenizers"));
    let mut adds_prefix = false;
    for step in steps {
        adds_prefix |= match step["type"].as_str() {
            Some("Prepend") => true,
            Some("Metaspace") => {
                step["prepend_scheme"] != "never" && step["add_prefix_space"] != false
            }
            Some("Replace") if step["content"] == "▁" => false,
            _ => {
                return Err(Error::Unsupported(format!(
                    "the tokenizer step {}",
                    step["type"]
                )));
            }
        };
    }
    Ok(metadata(adds_prefix))
}

fn metadata(adds_prefix: bool) -> Metadata {
    section(
        "tokenizer.ggml",
        [
            ("model", "llama".into()),
            ("pre", "default".into()),
            ("add_space_prefix", adds_prefix.into()),
        ],
    )
}

fn piece(message: &[u8]) -> Option<(String, TokenType, f32)> {
    let (mut text, mut kind, mut score) = (None, Normal, 0.0);
    for field in fields(message)? {
        match field {
            (number::PIECE_TEXT, Field::Bytes(bytes)) => text = str::from_utf8(bytes).ok(),
            (number::PIECE_SCORE, Field::Float(value)) => score = value,
            // The engine uses these numbers. A user-defined piece is reached by merging.
            (number::PIECE_TYPE, Field::Integer(value)) => {
                let mut kinds = [Unknown, Control, Unused, Byte].into_iter();
                kind = kinds.find(|&it| it as u64 == value).unwrap_or(Normal);
            }
            _ => {}
        }
    }
    Some((text?.to_owned(), kind, score))
}

fn integer(message: &[u8], wanted: u64) -> Option<u64> {
    fields(message)?.into_iter().find_map(|field| match field {
        (number, Field::Integer(value)) if number == wanted => Some(value),
        _ => None,
    })
}
