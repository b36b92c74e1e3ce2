//! SentencePiece's unigram tokenizers, as XLM-RoBERTa has.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::Value as Json;

use super::encoder::add_special_tokens;
use super::json::{self, Pipeline, flatten};
use super::vocabulary::{TokenType, Vocabulary};
use super::{ConfigFiles, Error, TOKENIZER, section};
use crate::gguf::Metadata;

#[derive(Deserialize)]
struct Model {
    vocab: Vec<(String, f32)>,
}

pub(super) fn read(
    pipeline: &Pipeline,
    configs: &ConfigFiles,
    vocabulary: &mut Vocabulary,
) -> Result<Metadata, Error> {
    let charsmap = charsmap(pipeline)?;
    let (Some(unknown), false) = (pipeline.model.unk_id, pipeline.is_sentencepiece()) else {
        let what = "a Unigram tokenizer that has no unknown token, or falls back to bytes";
        return Err(Error::Unsupported(what.into()));
    };
    for (id, (text, score)) in (0..).zip(json::model::<Model>(configs)?.vocab) {
        vocabulary.set(id, text, TokenType::Normal, score)?;
    }
    add_special_tokens(pipeline, vocabulary)?;
    vocabulary.check(unknown)?;
    vocabulary.kinds[unknown as usize] = TokenType::Unknown;

    let mut entries = vec![
        ("model", "t5".into()),
        ("pre", "default".into()),
        ("unknown_token_id", unknown.into()),
        ("add_space_prefix", true.into()),
        ("remove_extra_whitespaces", true.into()),
    ];
    entries.extend(charsmap.map(|bytes| ("precompiled_charsmap", bytes.into())));
    Ok(section("tokenizer.ggml", entries))
}

/// The table that normalises text. Fails unless the other steps only put one mark before each word.
fn charsmap(pipeline: &Pipeline) -> Result<Option<Vec<u8>>, Error> {
    let mut steps = flatten(&pipeline.normalizer, "normalizers");
    steps.extend(flatten(&pipeline.pre_tokenizer, "pretokenizers"));
    let (tables, steps): (Vec<_>, Vec<_>) =
        (steps.into_iter()).partition(|step| step["type"] == "Precompiled");
    if let Some(step) = steps
        .iter()
        .find(|it| !merges_spaces(it) && !marks_words(it))
    {
        let what = format!("the tokenizer step {}", step["type"]);
        return Err(Error::Unsupported(what));
    }
    if tables.len() > 1 || !steps.into_iter().any(marks_words) {
        let what = "a Unigram tokenizer that splits text in another way than XLM-RoBERTa's";
        return Err(Error::Unsupported(what.into()));
    }
    let encoded = tables
        .first()
        .and_then(|it| it["precompiled_charsmap"].as_str());
    let decoded = encoded.map(|text| BASE64_STANDARD.decode(text)).transpose();
    let decoded = decoded.map_err(|cause| Error::invalid(TOKENIZER, cause))?;
    Ok(decoded.filter(|bytes| !bytes.is_empty()))
}

fn merges_spaces(step: &Json) -> bool {
    match step["type"].as_str() {
        Some("WhitespaceSplit" | "Strip") => true,
        Some("Replace") => {
            step["pattern"]["Regex"] == " {2,}"
                && matches!(step["content"].as_str(), Some(" " | "▁"))
        }
        _ => false,
    }
}

fn marks_words(step: &Json) -> bool {
    step["type"] == "Metaspace"
        && step["replacement"] == "▁"
        && step["prepend_scheme"] != "never"
        && step["add_prefix_space"] != false
}
