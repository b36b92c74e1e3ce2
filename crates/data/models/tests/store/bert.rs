//! A one-layer BERT as sentence-transformers saves it, small enough to check by eye.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::llama::safetensors;

pub struct Bert {
    /// The config files. One that is null is left out, and one that is a string is that text.
    pub files: BTreeMap<&'static str, Json>,
    pub tensors: Vec<(String, Vec<u16>)>,
}

impl Bert {
    pub fn new() -> Self {
        let module = |class, path| json!({"type": format!("sentence_transformers.models.{class}"), "path": path});
        let special = |id, content| json!({"id": id, "content": content, "special": true});
        let files = [
            (
                "config.json",
                json!({
                    "model_type": "bert", "architectures": ["BertModel"], "vocab_size": 5,
                    "hidden_size": 2, "intermediate_size": 3, "num_hidden_layers": 1,
                    "num_attention_heads": 1, "max_position_embeddings": 8, "type_vocab_size": 2,
                }),
            ),
            (
                "tokenizer.json",
                json!({
                    "added_tokens": [special(0, "[UNK]"), special(1, "[CLS]"), special(2, "[SEP]")],
                    "normalizer": {"type": "BertNormalizer", "lowercase": true},
                    "pre_tokenizer": {"type": "BertPreTokenizer"},
                    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
                    "model": {
                        "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
                        "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "##b": 4},
                    },
                }),
            ),
            (
                "modules.json",
                json!([module("Transformer", ""), module("Pooling", "1_Pooling")]),
            ),
            (
                "1_Pooling/config.json",
                json!({"pooling_mode_cls_token": true}),
            ),
            ("sentence_bert_config.json", json!({"max_seq_length": 6})),
        ];
        let mut bert = Self {
            files: files.into(),
            tensors: Vec::new(),
        };
        for (table, rows) in [("word", 5), ("position", 8), ("token_type", 2)] {
            let name = format!("embeddings.{table}_embeddings.weight");
            bert.tensors.push((name, vec![rows, 2]));
        }
        bert.add("embeddings.LayerNorm", &[2]);
        bert.add("pooler.dense", &[2, 2]);
        for (module, shape) in [
            ("attention.self.query", &[2, 2][..]),
            ("attention.self.key", &[2, 2]),
            ("attention.self.value", &[2, 2]),
            ("attention.output.dense", &[2, 2]),
            ("attention.output.LayerNorm", &[2]),
            ("intermediate.dense", &[3, 2]),
            ("output.dense", &[2, 3]),
            ("output.LayerNorm", &[2]),
        ] {
            bert.add(&format!("encoder.layer.0.{module}"), shape);
        }
        bert
    }

    /// Adds a module's weight and bias.
    pub fn add(&mut self, module: &str, shape: &[u16]) {
        self.tensors
            .push((format!("{module}.weight"), shape.to_vec()));
        self.tensors
            .push((format!("{module}.bias"), shape[..1].to_vec()));
    }

    pub fn file(&mut self, name: &'static str) -> &mut Json {
        self.files.entry(name).or_default()
    }

    pub fn write(&self, mut put: impl FnMut(&str, Vec<u8>)) {
        for (name, json) in self.files.iter().filter(|(_, json)| !json.is_null()) {
            put(
                name,
                json.as_str().map_or(json.to_string(), String::from).into(),
            );
        }
        put("model.safetensors", safetensors(&self.tensors, "F32", 1.0));
    }
}
