//! Each layer's cache: keys and values for each token, or a state of a fixed size.

use std::collections::HashSet;

use models::gguf::{Array, Header, Value};

use crate::Setup;

/// A cache's cells come in multiples of this.
const CELL_STEP: f64 = 256.0;

/// Architectures with a sliding window whose headers need not say which layers have it. One layer
/// in each period has none. Others ignore `attention.sliding_window`.
const WINDOW_PERIODS: [(u64, &str); 6] = [
    (2, "gemma2 gpt-oss"),
    (3, "modern-bert"),
    (
        4,
        "afmoe cohere2 cohere2moe exaone4 exaone-moe laguna limite llama4 mellum muse-glimmer olmo2 smallthinker",
    ),
    (5, "gemma3n ricursive"),
    (6, "gemma3 gemma-embedding gemma-embedding2"),
    (8, "plamo3"),
];

/// Parts of the names of a recurrent layer's tensors.
const RECURRENT: [&str; 3] = ["ssm_", "time_mix", "shortconv"];

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LayerCache {
    /// The number of key elements, and below of value elements, kept for each token.
    keys: f64,
    values: f64,
    window: Option<f64>,
    /// The bytes of a recurrent state.
    state: f64,
    /// The number of query heads that read each KV head.
    pub query_heads: f64,
}

impl LayerCache {
    /// The bytes allocated for one request.
    pub fn allocated(&self, setup: &Setup) -> f64 {
        let ctx = f64::from(setup.ctx);
        let window = self.window.filter(|_| !setup.swa_full);
        let cells = window.map_or(ctx, |window| ctx.min(window + f64::from(setup.batch)));
        self.state + self.cell(setup) * (cells / CELL_STEP).ceil() * CELL_STEP
    }

    /// The layer's bytes in a checkpoint, which holds what cannot be rolled back.
    pub fn checkpoint(&self, setup: &Setup) -> f64 {
        let window = self.window.filter(|_| !setup.swa_full);
        self.state + self.cell(setup) * window.map_or(0.0, |window| window.min(setup.ctx.into()))
    }

    /// The bytes that a token reads after `depth` others.
    pub fn read(&self, setup: &Setup, depth: f64) -> f64 {
        self.state + self.cell(setup) * self.window.map_or(depth, |window| window.min(depth))
    }

    fn cell(&self, setup: &Setup) -> f64 {
        self.keys * setup.key_bytes + self.values * setup.value_bytes
    }
}

pub(crate) fn layers(header: &Header, blocks: usize) -> Vec<LayerCache> {
    let params = Hyperparameters(header);
    if params.at("attention.causal", 0) == Some(0.0) {
        return Vec::new();
    }
    let layers_with = |parts: &[&str]| -> HashSet<usize> {
        let names = header.tensors.iter().map(|tensor| tensor.name.as_str());
        let parsed = names.filter_map(|name| name.strip_prefix("blk.")?.split_once('.'));
        parsed
            .filter(|(_, name)| parts.iter().any(|part| name.starts_with(part)))
            .filter_map(|(layer, _)| layer.parse().ok())
            .collect()
    };
    let (recurrent, attending) = (layers_with(&RECURRENT), layers_with(&["attn_k."]));
    // The last layers may use earlier ones' caches, or be there only to draft tokens.
    let number = |key| header.hyperparameter(key).unwrap_or(0);
    let count = (blocks as u64)
        .saturating_sub(number("attention.shared_kv_layers"))
        .saturating_sub(number("nextn_predict_layers"));
    let layer = |(index, _)| match (recurrent.contains(&index), attending.contains(&index)) {
        (false, _) => params.attention(index),
        (true, true) => params.with_state(params.attention(index)),
        (true, false) => params.with_state(LayerCache::default()),
    };
    (0..count).enumerate().map(layer).collect()
}

/// A header's hyperparameters, each of which is one value or a list with one for each layer.
struct Hyperparameters<'a>(&'a Header);

impl Hyperparameters<'_> {
    fn get(&self, key: &str) -> Option<&Value> {
        let architecture = self.0.architecture()?;
        self.0.metadata.get(&format!("{architecture}.{key}"))
    }

    fn at(&self, key: &str, layer: usize) -> Option<f64> {
        let number = match self.get(key)? {
            Value::Array(Array::Bool(list)) => u64::from(*list.get(layer)?),
            Value::Array(Array::U32(list)) => u64::from(*list.get(layer)?),
            Value::Array(Array::I32(list)) => u64::try_from(*list.get(layer)?).ok()?,
            Value::Bool(flag) => u64::from(*flag),
            value => value.as_u64()?,
        };
        Some(number as f64)
    }

    fn attention(&self, layer: usize) -> LayerCache {
        let number = |key: &str| self.at(key, layer);
        let queries = number("attention.head_count").unwrap_or(0.0);
        let heads = number("attention.head_count_kv").unwrap_or(queries);
        let window = number("attention.sliding_window");
        let window = window.filter(|&window| window > 0.0 && self.has_window(layer));
        let length = |part| {
            let key = format!("attention.{part}_length");
            let narrowed = window.and_then(|_| number(&format!("{key}_swa")));
            let even = || number("embedding_length").unwrap_or(0.0) / queries.max(1.0);
            narrowed.or(number(&key)).unwrap_or_else(even)
        };
        // Latent attention keeps its values inside its keys.
        let is_latent = number("attention.key_length_mla").is_some();
        LayerCache {
            keys: heads * length("key"),
            values: if is_latent {
                0.0
            } else {
                heads * length("value")
            },
            window,
            state: 0.0,
            query_heads: (queries / heads.max(1.0)).max(1.0),
        }
    }

    fn has_window(&self, layer: usize) -> bool {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let usual = || {
            let name = self.0.architecture()?;
            let mut periods = WINDOW_PERIODS.into_iter();
            let found = periods.find(|(_, names)| names.split(' ').any(|known| known == name));
            Some(found?.0)
        };
        let period = match self.get(PATTERN) {
            Some(Value::Array(_)) => return self.at(PATTERN, layer).is_some_and(|flag| flag > 0.0),
            given => given.and_then(Value::as_u64).or_else(usual),
        };
        period.is_some_and(|period| !(layer as u64 + 1).is_multiple_of(period))
    }

    /// Adds the state of whichever kind the model has: Mamba's, RWKV's or a short convolution's.
    fn with_state(&self, layer: LayerCache) -> LayerCache {
        let number = |key| self.at(key, 0).unwrap_or(0.0);
        let history = |key| (number(key) - 1.0).max(0.0);
        let (inner, state) = (number("ssm.inner_size"), number("ssm.state_size"));
        let channels = inner + 2.0 * number("ssm.group_count") * state;
        let mamba = inner * state + history("ssm.conv_kernel") * channels;
        let rows = number("wkv.head_size") + history("shortconv.l_cache");
        LayerCache {
            state: 4.0 * (mamba + rows * number("embedding_length")),
            query_heads: layer.query_heads.max(1.0),
            ..layer
        }
    }
}
