//! What a model is for, which decides how it is served.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::gguf::{Header, Value};

/// Architectures that see a whole text at once, and cannot continue one.
const ENCODERS: [&str; 12] = [
    "bert",
    "eurobert",
    "gemma-embedding",
    "gemma-embedding2",
    "jina-bert-v2",
    "jina-bert-v3",
    "llama-embed",
    "modern-bert",
    "neo-bert",
    "nomic-bert",
    "nomic-bert-moe",
    "t5encoder",
];

/// llama.cpp's default number of tokens in one graph.
const BATCH: u32 = 512;

/// The engine's `enum llama_pooling_type`: how a text's tokens become one vector.
pub(crate) mod pooling {
    pub const MEAN: u32 = 1;
    pub const FIRST: u32 = 2;
    pub const LAST: u32 = 3;
    pub const RANK: u32 = 4;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    #[default]
    Generation,
    Embedding,
    Reranking,
}

impl Task {
    /// The task of a model, given a header with the tensors of all shards.
    pub fn of(header: &Header) -> Self {
        // Most rerankers declare no pooling, and differ from an embedder only by their classifier.
        let classifies = || header.tensors.iter().any(|t| t.name.starts_with("cls."));
        match header.pooling() {
            Some(pooling::RANK) => Self::Reranking,
            _ if header.is_encoder() && classifies() => Self::Reranking,
            None if !header.is_encoder() => Self::Generation,
            _ => Self::Embedding,
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl Header {
    /// The tokens in one graph, for requests of up to `ctx` tokens.
    ///
    /// A text can be fed in parts only if no token looks ahead and the last one gives the result.
    pub fn batch(&self, ctx: u32) -> u32 {
        let causal = self
            .architecture()
            .and_then(|name| self.metadata.get(&format!("{name}.attention.causal")));
        let looks_ahead = self.is_encoder() || causal == Some(&Value::Bool(false));
        if looks_ahead || matches!(self.pooling(), Some(pooling::MEAN | pooling::FIRST)) {
            ctx
        } else {
            BATCH
        }
    }

    /// Whether the file says how a text's tokens become one vector.
    pub fn declares_pooling(&self) -> bool {
        self.pooling().is_some()
    }

    fn pooling(&self) -> Option<u32> {
        let declared = self.hyperparameter("pooling_type")?.try_into().ok();
        declared.filter(|kind| (pooling::MEAN..=pooling::RANK).contains(kind))
    }

    /// Whether the model sees a whole text at once, and keeps no cache.
    pub fn is_encoder(&self) -> bool {
        self.architecture()
            .is_some_and(|name| ENCODERS.contains(&name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::TensorInfo;

    #[test]
    fn the_header_tells_the_task_and_the_batch() {
        for (architecture, pooling, tensor, expected) in [
            ("llama", None, "output.weight", ("generation", 512)),
            ("llama", Some(0), "output.weight", ("generation", 512)),
            ("qwen2", Some(1), "output.weight", ("embedding", 4096)),
            ("qwen3", Some(3), "output.weight", ("embedding", 512)),
            ("qwen3", Some(4), "cls.output.weight", ("reranking", 512)),
            ("bert", None, "token_embd.weight", ("embedding", 4096)),
            ("bert", Some(3), "token_embd.weight", ("embedding", 4096)),
            ("bert", None, "cls.weight", ("reranking", 4096)),
        ] {
            let mut header = Header {
                metadata: [("general.architecture".into(), architecture.into())].into(),
                tensors: vec![TensorInfo {
                    name: tensor.into(),
                    dims: vec![1],
                    ggml_type: 0,
                    offset: 0,
                    bytes: 4,
                }],
                data_offset: 0,
            };
            let key = format!("{architecture}.pooling_type");
            header
                .metadata
                .extend(pooling.map(|kind| (key, Value::U32(kind))));
            let found = (&*Task::of(&header).to_string(), header.batch(4096));
            assert_eq!(found, expected, "{architecture} {pooling:?}");
        }
    }
}
