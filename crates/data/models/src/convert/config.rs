//! The shape of a decoder, from `config.json`.

use serde::Deserialize;
use serde_json::Value as Json;

use super::config_files::CONFIG;
use super::family::Family;
use super::rope::Rope;
use super::{Error, section};
use crate::gguf::Metadata;

/// Limits on sizes, since buffers are allocated from them.
pub(super) const MAX_LAYERS: u32 = 512;
const MAX_EXPERTS: u32 = 1024;
pub(super) const MAX_WIDTH: u32 = 1 << 20;

/// A checked configuration: no size is zero or absurd.
#[derive(Debug)]
pub(super) struct Config {
    pub(super) family: &'static Family,
    pub(super) vocab_size: u32,
    pub(super) layers: u32,
    pub(super) hidden_size: u32,
    pub(super) feed_forward_size: u32,
    pub(super) heads: u32,
    pub(super) kv_heads: u32,
    pub(super) head_size: u32,
    pub(super) experts: Experts,
    pub(super) tied_embeddings: bool,
    pub(super) rope: Rope,
    pub(super) token_ids: TokenIds,
    causal: bool,
    context_length: u32,
    norm_epsilon: f32,
}

/// The mixture-of-experts sizes, all zero in a dense model.
#[derive(Debug, Default)]
pub(super) struct Experts {
    pub(super) count: u32,
    /// The feed-forward size of each expert.
    pub(super) size: u32,
    used: u32,
}

/// Special token ids, here or in `generation_config.json`. Each is absent, a number or a list.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct TokenIds {
    pub(super) bos_token_id: Json,
    pub(super) eos_token_id: Json,
}

#[derive(Deserialize)]
struct RawConfig {
    vocab_size: u32,
    num_hidden_layers: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    num_experts: Option<u32>,
    num_local_experts: Option<u32>,
    num_experts_per_tok: Option<u32>,
    moe_intermediate_size: Option<u32>,
    is_causal: Option<bool>,
    max_position_embeddings: Option<u32>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    #[serde(flatten)]
    token_ids: TokenIds,
}

impl Config {
    pub(super) fn read(json: &Json) -> Result<Self, Error> {
        // The family comes first, since another architecture's sizes have other names.
        let family = Family::of(json)?;
        check_supported(json)?;
        let raw = RawConfig::deserialize(json).map_err(|cause| Error::invalid(CONFIG, cause))?;

        let width = |name, value| size(name, value, MAX_WIDTH);
        let heads = width("num_attention_heads", raw.num_attention_heads)?;
        let kv_heads = width(
            "num_key_value_heads",
            raw.num_key_value_heads.unwrap_or(heads),
        )?;
        let head_size = width("head_dim", raw.head_dim.unwrap_or(raw.hidden_size / heads))?;
        if heads % kv_heads != 0 || head_size % 2 != 0 {
            let cause = format!("{heads} heads of size {head_size} cannot share {kv_heads} keys");
            return Err(Error::invalid(CONFIG, cause));
        }
        let experts = family.experts.as_ref().map(|_| Experts::read(&raw));
        // The defaults are those of the transformers library.
        Ok(Self {
            family,
            vocab_size: width("vocab_size", raw.vocab_size)?,
            layers: size("num_hidden_layers", raw.num_hidden_layers, MAX_LAYERS)?,
            hidden_size: width("hidden_size", raw.hidden_size)?,
            feed_forward_size: width("intermediate_size", raw.intermediate_size)?,
            heads,
            kv_heads,
            head_size,
            experts: experts.transpose()?.unwrap_or_default(),
            tied_embeddings: raw.tie_word_embeddings.unwrap_or(false),
            rope: Rope::read(json)?,
            token_ids: raw.token_ids,
            causal: raw.is_causal.unwrap_or(true),
            context_length: raw.max_position_embeddings.unwrap_or(2048),
            norm_epsilon: raw.rms_norm_eps.unwrap_or(1e-6),
        })
    }

    pub(super) fn metadata(&self) -> Metadata {
        let architecture = self.family.architecture;
        let mut metadata = section(
            architecture,
            [
                ("vocab_size", self.vocab_size.into()),
                ("block_count", self.layers.into()),
                ("context_length", self.context_length.into()),
                ("embedding_length", self.hidden_size.into()),
                ("feed_forward_length", self.feed_forward_size.into()),
                ("attention.head_count", self.heads.into()),
                ("attention.head_count_kv", self.kv_heads.into()),
                ("attention.key_length", self.head_size.into()),
                ("attention.value_length", self.head_size.into()),
                ("attention.layer_norm_rms_epsilon", self.norm_epsilon.into()),
                ("rope.dimension_count", self.head_size.into()),
            ],
        );
        if self.family.experts.is_some() {
            let entries = [
                ("expert_count", self.experts.count.into()),
                ("expert_used_count", self.experts.used.into()),
                ("expert_feed_forward_length", self.experts.size.into()),
            ];
            metadata.extend(section(architecture, entries));
        }
        if !self.causal {
            metadata.extend(section(architecture, [("attention.causal", false.into())]));
        }
        metadata.extend(self.rope.metadata(architecture));
        metadata
    }
}

impl Experts {
    fn read(raw: &RawConfig) -> Result<Self, Error> {
        let count = raw.num_local_experts.or(raw.num_experts).unwrap_or(0);
        let count = size("num_experts", count, MAX_EXPERTS)?;
        let width = raw.moe_intermediate_size.unwrap_or(raw.intermediate_size);
        Ok(Self {
            count,
            size: size("moe_intermediate_size", width, MAX_WIDTH)?,
            used: size(
                "num_experts_per_tok",
                raw.num_experts_per_tok.unwrap_or(0),
                count,
            )?,
        })
    }
}

fn check_supported(config: &Json) -> Result<(), Error> {
    let dense_layers = config["mlp_only_layers"].get(0).is_some()
        || config["decoder_sparse_step"]
            .as_u64()
            .is_some_and(|step| step != 1);
    if dense_layers || config["norm_topk_prob"] == false {
        return Err(Error::Unsupported("an unusual mixture of experts".into()));
    }
    match config["hidden_act"].as_str() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(Error::Unsupported(format!("the activation {other:?}"))),
    }
}

pub(super) fn size(name: &str, value: u32, limit: u32) -> Result<u32, Error> {
    if !(1..=limit).contains(&value) {
        let cause = format!("{name} is {value}, outside 1 to {limit}");
        return Err(Error::invalid(CONFIG, cause));
    }
    Ok(value)
}
