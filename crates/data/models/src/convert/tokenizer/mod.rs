//! A model's tokenizer, as the `tokenizer.*` keys of a GGUF.

mod encoder;
mod json;
mod pre_tokenizer;
mod protobuf;
mod sentencepiece;
mod special_tokens;
mod template;
mod unigram;
mod vocabulary;
mod word_piece;

use serde_json::Value as Json;

use super::config::Config;
use super::config_files::{SENTENCEPIECE, TOKENIZER, TOKENIZER_CONFIG};
use super::{ConfigFiles, Error, section};
use crate::gguf::Metadata;
pub(super) use encoder::EncoderTokenizer;
use json::{Bpe, Pipeline};
use vocabulary::{TokenType, Vocabulary};

pub(super) struct Tokenizer {
    vocabulary: Vocabulary,
    metadata: Metadata,
}

impl Tokenizer {
    /// Reads a decoder's tokenizer.
    pub(super) fn read(configs: &ConfigFiles, config: &Config) -> Result<Self, Error> {
        let settings: Json = configs.optional(TOKENIZER_CONFIG)?.unwrap_or_default();
        let pipeline: Option<Pipeline> = configs.optional(TOKENIZER)?;
        pipeline.iter().try_for_each(Pipeline::check_bpe)?;
        let mut vocabulary = Vocabulary::new(config.vocab_size);
        // Where there are both files, `tokenizer.model` may be a leftover or another format.
        let byte_level = pipeline.as_ref().filter(|it| !it.is_sentencepiece());
        let mut metadata = match (byte_level, configs.bytes(SENTENCEPIECE), &pipeline) {
            (Some(pipeline), ..) => byte_level_bpe(pipeline, configs, &mut vocabulary)?,
            (_, Some(file), pipeline) => {
                sentencepiece::from_model(file, pipeline.as_ref(), configs, &mut vocabulary)?
            }
            (.., Some(pipeline)) => sentencepiece::from_json(pipeline, configs, &mut vocabulary)?,
            _ => return Err(Error::MissingFile(TOKENIZER.into())),
        };
        vocabulary.add_from_settings(&settings);
        if byte_level.is_none() {
            let mut entries = vec![("scores", vocabulary.scores.clone().into())];
            let prefix = settings["add_prefix_space"].as_bool();
            entries.extend(prefix.map(|prefix| ("add_space_prefix", prefix.into())));
            metadata.extend(section("tokenizer.ggml", entries));
        }

        let post_processor = pipeline.as_ref().map(|it| &it.post_processor);
        let bos_eos =
            special_tokens::BosEos::read(post_processor, &settings, byte_level.is_none())?;
        let tokens = &vocabulary.texts;
        metadata.extend(special_tokens::metadata(
            configs, config, &settings, &bos_eos, tokens,
        )?);
        Ok(Self {
            vocabulary,
            metadata,
        })
    }

    /// The token text for each row of the embeddings.
    pub(super) fn tokens(&self) -> &[String] {
        &self.vocabulary.texts
    }

    pub(super) fn into_metadata(mut self) -> Metadata {
        let Vocabulary { texts, kinds, .. } = self.vocabulary;
        let kinds: Vec<_> = kinds.into_iter().map(|kind| kind as i32).collect();
        let entries = [("tokens", texts.into()), ("token_type", kinds.into())];
        self.metadata.extend(section("tokenizer.ggml", entries));
        self.metadata
    }
}

fn byte_level_bpe(
    pipeline: &Pipeline,
    configs: &ConfigFiles,
    vocabulary: &mut Vocabulary,
) -> Result<Metadata, Error> {
    let pre = pre_tokenizer::name(&pipeline.pre_tokenizer, pipeline.model.ignore_merges)?;
    let nfc = pipeline.normalizes_to_nfc()?;
    let Bpe { vocab, merges } = json::model(configs)?;
    for (text, id) in vocab {
        vocabulary.set(id, text, TokenType::Normal, 0.0)?;
    }
    for token in &pipeline.added_tokens {
        vocabulary.check(token.id)?;
        vocabulary.add(token.id, &token.content, token.special);
    }
    let merges: Vec<_> = merges.into_iter().map(json::Merge::into_text).collect();
    Ok(section(
        "tokenizer.ggml",
        [
            ("model", "gpt2".into()),
            ("pre", pre.into()),
            ("merges", merges.into()),
            ("normalizer.nfc", nfc.into()),
            // Some pre-tokenizers' names would have the engine drop spaces before punctuation.
            ("clean_spaces", false.into()),
        ],
    ))
}
