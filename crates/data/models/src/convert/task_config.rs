//! Whether a decoder generates, embeds or reranks. Its `config.json` does not tell.

use serde::Deserialize;
use serde_json::Value as Json;

use super::config_files::GENERATION_CONFIG;
use super::{ConfigFiles, Error, section, sentence_transformers};
use crate::gguf::{Metadata, Value};
use crate::task::pooling;

/// The prompt that Qwen 3's rerankers were trained to answer with one of [`LABELS`].
const RERANK_PROMPT: &str = "<|im_start|>system\nJudge whether the Document meets the requirements \
    based on the Query and the Instruct provided. Note that the answer can only be \"yes\" or \
    \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant \
    passages that answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n";
const LABELS: [&str; 2] = ["yes", "no"];

#[derive(Clone, Copy, Debug)]
pub(super) enum TaskConfig {
    Generation,
    Embedding {
        pooling: u32,
    },
    /// A reranker, with the token ids of the [`LABELS`].
    Reranking {
        label_ids: [u64; 2],
    },
}

impl TaskConfig {
    pub(super) fn read(
        name: &str,
        configs: &ConfigFiles,
        tokens: &[String],
    ) -> Result<Self, Error> {
        if name.to_ascii_lowercase().contains("qwen3-reranker") {
            let id = |word| (0..).zip(tokens).find(|(_, token)| *token == word);
            return match LABELS.map(id) {
                [Some((yes, _)), Some((no, _))] => Ok(Self::Reranking {
                    label_ids: [yes, no],
                }),
                _ => Err(Error::Unsupported("a reranker without yes and no".into())),
            };
        }
        let pooling = sentence_transformers::pooling(configs)?;
        Ok(pooling.map_or(Self::Generation, |pooling| Self::Embedding { pooling }))
    }

    pub(super) fn metadata(
        self,
        architecture: &str,
        configs: &ConfigFiles,
    ) -> Result<Metadata, Error> {
        Ok(match self {
            Self::Generation => sampling(&configs.optional(GENERATION_CONFIG)?.unwrap_or_default()),
            Self::Embedding { pooling } => {
                section(architecture, [("pooling_type", pooling.into())])
            }
            Self::Reranking { .. } => {
                let labels = LABELS.map(String::from).to_vec();
                let entries = [
                    ("pooling_type", pooling::RANK.into()),
                    ("classifier.output_labels", labels.into()),
                ];
                let mut metadata = section(architecture, entries);
                metadata.insert(
                    "tokenizer.chat_template.rerank".into(),
                    RERANK_PROMPT.into(),
                );
                metadata
            }
        })
    }
}

/// The publisher's sampling settings, which the engine uses where a request has none.
fn sampling(settings: &Json) -> Metadata {
    let fraction = |key| f32::deserialize(&settings[key]).ok().map(Value::from);
    let entries = [
        ("temp", fraction("temperature")),
        (
            "top_k",
            i32::deserialize(&settings["top_k"]).ok().map(Value::from),
        ),
        ("top_p", fraction("top_p")),
        ("min_p", fraction("min_p")),
        ("penalty_repeat", fraction("repetition_penalty")),
    ];
    let present = entries
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)));
    section("general.sampling", present)
}
