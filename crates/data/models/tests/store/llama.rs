//! A one-layer Llama in Hugging Face's layout, small enough to check by eye.

use half::{bf16, f16};
use serde_json::{Value as Json, json};

use crate::hub::MockHub;

pub struct Llama {
    pub config: Json,
    pub tokenizer: Json,
    pub tokenizer_config: Json,
    pub tensors: Vec<(String, Vec<u16>)>,
    pub scale: f32,
    pub dtype: &'static str,
    pub shards: usize,
}

impl Llama {
    pub fn new() -> Self {
        let layer = |name, shape: &[u16]| (format!("model.layers.0.{name}"), shape.to_vec());
        Self {
            config: json!({
                "architectures": ["LlamaForCausalLM"], "vocab_size": 7, "hidden_size": 8,
                "intermediate_size": 3, "num_hidden_layers": 1, "num_attention_heads": 2,
                "num_key_value_heads": 1, "max_position_embeddings": 64, "rope_theta": 100_000,
                "rope_scaling": null, "tie_word_embeddings": true, "eos_token_id": [3, 4],
            }),
            tokenizer: json!({
                "added_tokens": [
                    {"id": 3, "content": "<s>", "special": true},
                    {"id": 4, "content": "<end>", "special": true},
                    {"id": 5, "content": "<think>", "special": false},
                ],
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                    {"type": "Digits", "individual_digits": true},
                    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
                ]},
                "model": {"type": "BPE", "vocab": {"a": 0, "Ġ": 1, "Ġa": 2}, "merges": [["Ġ", "a"]]},
            }),
            tokenizer_config: json!({
                "bos_token": "<s>", "eos_token": {"content": "<end>"}, "chat_template": "inline",
            }),
            tensors: vec![
                ("model.embed_tokens.weight".into(), vec![7, 8]),
                layer("input_layernorm.weight", &[8]),
                layer("post_attention_layernorm.weight", &[8]),
                layer("self_attn.q_proj.weight", &[8, 8]),
                layer("self_attn.q_proj.bias", &[8]),
                layer("self_attn.k_proj.weight", &[4, 8]),
                layer("self_attn.v_proj.weight", &[4, 8]),
                layer("self_attn.o_proj.weight", &[8, 8]),
                layer("self_attn.rotary_emb.inv_freq", &[2]),
                layer("mlp.gate_proj.weight", &[3, 8]),
                layer("mlp.up_proj.weight", &[3, 8]),
                layer("mlp.down_proj.weight", &[8, 3]),
                ("model.norm.weight".into(), vec![8]),
            ],
            scale: 1.0,
            dtype: "BF16",
            shards: 1,
        }
    }

    pub fn upload(&self, hub: &MockHub) {
        hub.put("config.json", self.config.to_string());
        hub.put("tokenizer.json", self.tokenizer.to_string());
        hub.put("tokenizer_config.json", self.tokenizer_config.to_string());
        if self.shards == 1 {
            return hub.put(
                "model.safetensors",
                safetensors(&self.tensors, self.dtype, self.scale),
            );
        }
        let mut index = json!({});
        let per_shard = self.tensors.len().div_ceil(self.shards);
        for (number, tensors) in self.tensors.chunks(per_shard).enumerate() {
            let file = format!("model-{number}.safetensors");
            hub.put(&file, safetensors(tensors, self.dtype, self.scale));
            for (name, _) in tensors {
                index["weight_map"][name] = json!(file);
            }
        }
        hub.put("model.safetensors.index.json", index.to_string());
    }
}

/// A file in which each tensor holds 0, 1, 2 and so on, times `scale`.
pub fn safetensors(tensors: &[(String, Vec<u16>)], dtype: &str, scale: f32) -> Vec<u8> {
    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut data = Vec::new();
    for (name, shape) in tensors {
        let start = data.len();
        for index in 0..shape.iter().product::<u16>() {
            let value = f32::from(index) * scale;
            match dtype {
                "F32" => data.extend(value.to_le_bytes()),
                "F16" => data.extend(f16::from_f32(value).to_le_bytes()),
                _ => data.extend(bf16::from_f32(value).to_le_bytes()),
            }
        }
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        &data,
    ]
    .concat()
}
