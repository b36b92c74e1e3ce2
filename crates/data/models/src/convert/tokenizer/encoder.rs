//! An encoder's tokenizer: WordPiece, Unigram or byte-level BPE, and the special tokens around its texts.

use serde::Deserialize;
use serde_json::Value as Json;

use super::json::Pipeline;
use super::template::Template;
use super::vocabulary::{TokenType, Vocabulary};
use super::{ConfigFiles, Error, TOKENIZER, TOKENIZER_CONFIG, Tokenizer, section};
use super::{byte_level_bpe, unigram, word_piece};
use crate::convert::sentence_transformers::Input;
use crate::gguf::Metadata;
use crate::tokenizer::SECOND_TEXT_OFFSET;

pub(in crate::convert) struct EncoderTokenizer {
    pub(in crate::convert) metadata: Metadata,
    /// Whether the vocabulary has a second half, for the tokens of a pair's second text.
    pub(in crate::convert) marks_second_text: bool,
    pub(in crate::convert) max_length: Option<u32>,
}

impl EncoderTokenizer {
    /// Reads the tokenizer of a model with so many `rows` of embeddings.
    pub(in crate::convert) fn read(
        configs: &ConfigFiles,
        rows: u32,
        input: &Input,
        takes_pairs: bool,
    ) -> Result<Self, Error> {
        let settings: Json = configs.optional(TOKENIZER_CONFIG)?.unwrap_or_default();
        let pipeline = match configs.optional::<Pipeline>(TOKENIZER)? {
            Some(pipeline) => pipeline,
            None => word_piece::pipeline_of_word_list(configs, &settings)?,
        };
        let mut vocabulary = Vocabulary::new(rows);
        let mut metadata = match pipeline.kind() {
            "WordPiece" => word_piece::read(&pipeline, configs, &settings, input, &mut vocabulary)?,
            _ if input.do_lower_case => {
                let what = "lower-casing before a tokenizer other than WordPiece";
                return Err(Error::Unsupported(what.into()));
            }
            "Unigram" => unigram::read(&pipeline, configs, &mut vocabulary)?,
            _ => {
                pipeline.check_bpe()?;
                byte_level_bpe(&pipeline, configs, &mut vocabulary)?
            }
        };
        let template = Template::read(&pipeline.post_processor, takes_pairs)?;
        if template.marks_second_text {
            if pipeline.kind() == "BPE" {
                return Err(Error::Unsupported("token types with BPE".into()));
            }
            vocabulary.grow(2 * rows);
            metadata.insert(SECOND_TEXT_OFFSET.into(), rows.into());
        }
        if pipeline.kind() == "Unigram" {
            let scores = [("scores", vocabulary.scores.clone().into())];
            metadata.extend(section("tokenizer.ggml", scores));
        }
        if takes_pairs && pipeline.kind() == "BPE" {
            // The engine tokenises these pairs, and finds special tokens in them only if it has a template.
            metadata.insert(
                "tokenizer.chat_template.rerank".into(),
                template.pair().into(),
            );
        }
        metadata.extend(special_tokens(&template, &vocabulary)?);
        let tokenizer = Tokenizer {
            vocabulary,
            metadata,
        };
        Ok(Self {
            metadata: tokenizer.into_metadata(),
            marks_second_text: template.marks_second_text,
            // Where there is no limit, the library writes 10³⁰.
            max_length: u32::deserialize(&settings["model_max_length"]).ok(),
        })
    }
}

/// Sets the special tokens. Fails for any other added token, as it would be looked for in normalised text.
pub(super) fn add_special_tokens(
    pipeline: &Pipeline,
    vocabulary: &mut Vocabulary,
) -> Result<(), Error> {
    pipeline.added_tokens.iter().try_for_each(|token| {
        if !token.special {
            let what = format!("the added token {:?}", token.content);
            return Err(Error::Unsupported(what));
        }
        vocabulary.set(token.id, token.content.clone(), TokenType::Control, 0.0)
    })
}

fn special_tokens(template: &Template<'_>, vocabulary: &Vocabulary) -> Result<Metadata, Error> {
    let missing = |text| Error::invalid(TOKENIZER, format!("it has no token {text:?}"));
    let id = |text| vocabulary.id(text).ok_or_else(|| missing(text));
    let (first, last) = (id(template.first)?, id(template.last)?);
    // The engine never pads or masks, but its defaults for these may lie outside the vocabulary.
    let either = |texts: [&str; 2]| texts.into_iter().find_map(|text| vocabulary.id(text));
    let entries = [
        ("bos_token_id", first.into()),
        ("eos_token_id", last.into()),
        ("seperator_token_id", last.into()),
        (
            "padding_token_id",
            either(["[PAD]", "<pad>"]).unwrap_or(last).into(),
        ),
        (
            "mask_token_id",
            either(["[MASK]", "<mask>"]).unwrap_or(last).into(),
        ),
        ("add_bos_token", true.into()),
        ("add_eos_token", true.into()),
        ("add_sep_token", template.doubles_separator.into()),
    ];
    Ok(section("tokenizer.ggml", entries))
}
