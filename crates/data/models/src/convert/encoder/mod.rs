//! BERT, RoBERTa and XLM-RoBERTa, as embedders and as cross-encoders.

mod tensors;

use serde::Deserialize;
use serde_json::Value as Json;

use super::config::{MAX_LAYERS, MAX_WIDTH, size};
use super::config_files::CONFIG;
use super::sentence_transformers::{self, Input};
use super::tokenizer::EncoderTokenizer;
use super::{ConfigFiles, Error, section};
use crate::gguf::Metadata;
use crate::task::pooling;

/// The engine runs them all as BERT.
pub(super) const ARCHITECTURE: &str = "bert";
pub(super) const CLASSES: [&str; 3] = ["Bert", "Roberta", "XLMRoberta"];
/// Encoders are small, and quantising moves their vectors enough to reorder close results.
pub(super) const DEFAULT_TAG: &str = "F16";

/// A checked configuration: no size is zero or absurd.
#[derive(Debug)]
pub(super) struct Encoder {
    class: &'static str,
    sizes: Sizes,
    /// The position of a text's first token. RoBERTa counts from after its padding token's id.
    first_position: u32,
    context_length: u32,
    pooling: u32,
    /// Whether a pair's second text has a token type of its own.
    marks_second_text: bool,
}

/// The fields of `config.json`.
#[derive(Debug, Deserialize)]
struct Sizes {
    vocab_size: u32,
    num_hidden_layers: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_attention_heads: u32,
    max_position_embeddings: u32,
    type_vocab_size: u32,
    layer_norm_eps: Option<f32>,
    pad_token_id: Option<u32>,
}

impl Encoder {
    /// The encoder and its metadata. `None` if `config.json` describes another kind of model.
    pub(super) fn read(
        json: &Json,
        configs: &ConfigFiles,
    ) -> Result<Option<(Self, Metadata)>, Error> {
        let model_type = json["model_type"].as_str().unwrap_or("").replace('-', "");
        let mut classes = CLASSES.into_iter();
        let Some(class) = classes.find(|class| class.eq_ignore_ascii_case(&model_type)) else {
            return Ok(None);
        };
        check_supported(json)?;
        let pooling = pooling_of(class, json, configs)?;
        let sizes = Sizes::read(json)?;
        let input = Input::read(configs)?;
        let is_reranker = pooling == pooling::RANK;
        let tokenizer = EncoderTokenizer::read(configs, sizes.vocab_size, &input, is_reranker)?;
        if tokenizer.marks_second_text && sizes.type_vocab_size < 2 {
            let cause = "it has one token type, and the tokenizer gives two";
            return Err(Error::invalid(CONFIG, cause));
        }

        let first_position = match class {
            "Bert" => 0,
            _ => sizes.pad_token_id.unwrap_or(1).saturating_add(1),
        };
        let positions = sizes.max_position_embeddings.saturating_sub(first_position);
        let trained = input.max_seq_length.or(tokenizer.max_length);
        let context_length = trained.map_or(positions, |trained| trained.min(positions));
        let encoder = Self {
            class,
            sizes,
            first_position,
            context_length: size("the longest input", context_length, MAX_WIDTH)?,
            pooling,
            marks_second_text: tokenizer.marks_second_text,
        };
        let mut metadata = encoder.metadata();
        metadata.extend(tokenizer.metadata);
        Ok(Some((encoder, metadata)))
    }

    fn metadata(&self) -> Metadata {
        let sizes = &self.sizes;
        let epsilon = sizes.layer_norm_eps.unwrap_or(1e-12);
        let mut entries = vec![
            ("block_count", sizes.num_hidden_layers.into()),
            ("context_length", self.context_length.into()),
            ("embedding_length", sizes.hidden_size.into()),
            ("feed_forward_length", sizes.intermediate_size.into()),
            ("attention.head_count", sizes.num_attention_heads.into()),
            ("attention.layer_norm_epsilon", epsilon.into()),
            ("attention.causal", false.into()),
            ("pooling_type", self.pooling.into()),
        ];
        if self.pooling == pooling::RANK {
            // llama-server ranks only text, but it embeds token ids. This makes the score their vector.
            entries.push(("embedding_length_out", 1_u32.into()));
        }
        let mut metadata = section(ARCHITECTURE, entries);
        let types = [("token_type_count", sizes.type_vocab_size.into())];
        metadata.extend(section("tokenizer.ggml", types));
        metadata
    }
}

impl Sizes {
    fn read(json: &Json) -> Result<Self, Error> {
        let sizes = Self::deserialize(json).map_err(|cause| Error::invalid(CONFIG, cause))?;
        let (hidden, heads) = (sizes.hidden_size, sizes.num_attention_heads);
        size("num_hidden_layers", sizes.num_hidden_layers, MAX_LAYERS)?;
        for (name, value) in [
            ("vocab_size", sizes.vocab_size),
            ("hidden_size", hidden),
            ("intermediate_size", sizes.intermediate_size),
            ("num_attention_heads", heads),
            ("max_position_embeddings", sizes.max_position_embeddings),
            ("type_vocab_size", sizes.type_vocab_size),
        ] {
            size(name, value, MAX_WIDTH)?;
        }
        if hidden % heads != 0 {
            let cause = format!("{heads} heads cannot share a width of {hidden}");
            return Err(Error::invalid(CONFIG, cause));
        }
        Ok(sizes)
    }
}

/// The pooling of an embedder, or that which makes a cross-encoder's score.
fn pooling_of(class: &str, json: &Json, configs: &ConfigFiles) -> Result<u32, Error> {
    // The library pools whatever network it has saved, and takes the mean of a bare one.
    if let Some(pooling) = sentence_transformers::pooling(configs)? {
        return Ok(pooling);
    }
    sentence_transformers::check_steps(configs)?;
    let name = json["architectures"][0].as_str();
    match name.map_or(Some("Model"), |name| name.strip_prefix(class)) {
        Some("Model" | "ForMaskedLM" | "ForPreTraining") => Ok(pooling::MEAN),
        Some("ForSequenceClassification") => {
            let listed = json["id2label"].as_object().map(|it| it.len() as u64);
            match listed.or(json["num_labels"].as_u64()).unwrap_or(2) {
                1 => Ok(pooling::RANK),
                count => Err(Error::Unsupported(format!(
                    "a classifier with {count} labels in place of one score"
                ))),
            }
        }
        _ => Err(Error::Unsupported(format!(
            "the head of a {:?}",
            name.unwrap_or_default()
        ))),
    }
}

fn check_supported(json: &Json) -> Result<(), Error> {
    let what = match (
        json["position_embedding_type"].as_str(),
        json["hidden_act"].as_str(),
    ) {
        _ if json["is_decoder"] == true => "an encoder as a decoder".into(),
        (Some(kind), _) if kind != "absolute" => format!("positions of the type {kind:?}"),
        (_, None | Some("gelu" | "gelu_new" | "gelu_pytorch_tanh")) => return Ok(()),
        (_, Some(other)) => format!("the activation {other:?}"),
    };
    Err(Error::Unsupported(what))
}
