//! A model's sizes, read from its header.

use models::gguf::{Array, Header, TensorInfo, TensorType, Value};
use models::{Model, Preview, Task};

use crate::kv_cache::{self, LayerCache};
use crate::quantization::Recipe;
use crate::{Setup, coverage};

const EMBEDDINGS: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";
/// A limit on blocks, above what llama.cpp loads.
const MAX_BLOCKS: u16 = 1 << 10;

#[derive(Clone, Debug, Default)]
pub struct ModelProfile {
    pub(crate) weights: Vec<Weight>,
    pub(crate) blocks: usize,
    /// The KV cache or recurrent state of each block, up to the last block that has one.
    pub(crate) layers: Vec<LayerCache>,
    header_bytes: f64,
    /// The bytes of the projector and the adapter, which are copied to the device and not mapped.
    pub(crate) uploaded_bytes: f64,
    draft: Option<Box<Self>>,
    pub(crate) width: f64,
    /// The values that a token's feed-forward step holds, over all its active experts.
    pub(crate) hidden: f64,
    pub(crate) vocabulary: f64,
    /// The number of the tokenizer's tokens and merges.
    pub(crate) token_entries: f64,
    /// The share of the experts that a token uses.
    pub(crate) active: f64,
    /// Why an executor cannot run the model on the CPU, and on a GPU. Each completes the word "as".
    pub(crate) obstacles: [Option<String>; 2],
}

#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub name: String,
    pub dims: Vec<u64>,
    pub tensor_type: TensorType,
    pub bytes: f64,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Every token reads the whole tensor.
    Dense,
    /// A token reads the experts that it is routed to.
    Experts,
    /// A token reads one row.
    Table,
    /// The embeddings, where they are the output matrix too.
    Tied,
}

impl ModelProfile {
    /// Reads the sizes from the model's `header`, which has the tensors of all its shards.
    pub fn new(model: &Model, header: &Header) -> Self {
        Self::of_header(header, model.bytes, model.projector_bytes())
    }

    /// The sizes that a model will have once it is pulled.
    pub fn of_preview(preview: &Preview) -> Self {
        let profile = Self::of_header(&preview.header, preview.bytes, preview.projector_bytes);
        match preview.quantize_to.and_then(Recipe::named) {
            Some(recipe) => recipe.apply(&profile),
            None => profile,
        }
    }

    /// `bytes` is the size of all the model's files, with the projector.
    fn of_header(header: &Header, bytes: u64, projector_bytes: u64) -> Self {
        let number = |key| header.hyperparameter(key).unwrap_or(0) as f64;
        let has_output = header.tensors.iter().any(|tensor| tensor.name == OUTPUT);
        let weight = |tensor| Weight::new(tensor, has_output);
        let weights: Vec<_> = header.tensors.iter().filter_map(weight).collect();
        let (experts, used) = (number("expert_count"), number("expert_used_count"));
        let hidden = |weight: &Weight| {
            let copies = if weight.role == Role::Experts {
                used
            } else {
                1.0
            };
            weight.dims.first().map_or(0.0, |&row| row as f64 * copies)
        };
        let downs = weights.iter().filter(|it| it.name.contains("ffn_down"));
        let merges = match header.metadata.get("tokenizer.ggml.merges") {
            Some(Value::Array(Array::String(merges))) => merges.len(),
            _ => 0,
        };
        let projector_bytes = projector_bytes as f64;
        let tensor_bytes: f64 = weights.iter().map(|weight| weight.bytes).sum();
        let blocks = header.hyperparameter("block_count").unwrap_or(0);
        let blocks = u16::try_from(blocks).map_or(MAX_BLOCKS, |it| it.min(MAX_BLOCKS));
        let vocabulary = header.vocab_size().unwrap_or(0) as f64;
        let obstacle = |is_gpu| match Task::of(header) {
            Task::Generation if projector_bytes > 0.0 => Some("has a projector".into()),
            Task::Generation => coverage::of_header(header, is_gpu),
            Task::Embedding | Task::Reranking => Some("does not generate text".into()),
        };
        Self {
            obstacles: [false, true].map(|it| Some(format!("the model {}", obstacle(it)?))),
            blocks: blocks.into(),
            layers: kv_cache::layers(header, blocks.into()),
            vocabulary,
            header_bytes: (bytes as f64 - projector_bytes - tensor_bytes).max(0.0),
            uploaded_bytes: projector_bytes,
            draft: None,
            width: number("embedding_length"),
            hidden: downs.map(hidden).fold(0.0, f64::max),
            token_entries: vocabulary + merges as f64,
            active: if used > 0.0 && used < experts {
                used / experts
            } else {
                1.0
            },
            weights,
        }
    }

    /// A dense model of which only the size is known. It has no KV cache.
    pub fn of_size(bytes: u64) -> Self {
        const BLOCKS: usize = 32;
        let weight = |block| Weight {
            name: format!("blk.{block}.all"),
            dims: Vec::new(),
            tensor_type: crate::quantization::Q4_K,
            bytes: bytes as f64 / BLOCKS as f64,
            role: Role::Dense,
        };
        Self {
            weights: (0..BLOCKS).map(weight).collect(),
            blocks: BLOCKS,
            obstacles: [(); 2].map(|()| Some("the model is not known".into())),
            ..Self::default()
        }
    }

    pub fn add_adapter(&mut self, bytes: u64) {
        self.uploaded_bytes += bytes as f64;
        self.obstacles.fill(Some("the VM has an adapter".into()));
    }

    /// Notes that the GPU runs only the engine's kernels, whatever the model.
    pub fn lack_gpu_kernels(&mut self) {
        self.obstacles[1].get_or_insert_with(|| "we have no kernels for this GPU".into());
    }

    pub fn set_draft(&mut self, draft: Self) {
        for (own, its) in self.obstacles.iter_mut().zip(&draft.obstacles) {
            *own = own.take().or(its
                .as_ref()
                .map(|it| it.replacen("model", "draft model", 1)));
        }
        self.draft = Some(draft.into());
    }

    pub(crate) fn draft(&self) -> Option<&Self> {
        self.draft.as_deref()
    }

    /// The sum of `size` over the model and its draft model.
    pub(crate) fn total(&self, size: impl Fn(&Self) -> f64) -> f64 {
        size(self) + self.draft().map_or(0.0, size)
    }

    pub(crate) fn bytes(&self) -> f64 {
        self.total(|it| {
            let weights: f64 = it.weights.iter().map(|weight| weight.bytes).sum();
            it.header_bytes + it.uploaded_bytes + weights
        })
    }

    /// The KV cache of all the slots, without the draft model's.
    pub(crate) fn kv_bytes(&self, setup: &Setup) -> f64 {
        let per_slot: f64 = self.layers.iter().map(|it| it.allocated(setup)).sum();
        per_slot * f64::from(setup.parallel)
    }

    /// The bytes of `weight` that one step reads, when it decodes a token for each of `streams`.
    pub(crate) fn read(&self, weight: &Weight, streams: f64) -> f64 {
        weight.bytes
            * match weight.role {
                Role::Dense | Role::Tied => 1.0,
                Role::Experts => 1.0 - (1.0 - self.active).powf(streams),
                Role::Table => 0.0,
            }
    }
}

impl Weight {
    fn new(tensor: &TensorInfo, has_output: bool) -> Option<Self> {
        let role = match tensor.name.as_str() {
            EMBEDDINGS if !has_output => Role::Tied,
            name if name.ends_with("_embd.weight") => Role::Table,
            name if name.contains("_exps") => Role::Experts,
            _ => Role::Dense,
        };
        Some(Self {
            name: tensor.name.clone(),
            dims: tensor.dims.clone(),
            tensor_type: TensorType::from_id(tensor.ggml_type)?,
            bytes: tensor.bytes as f64,
            role,
        })
    }

    pub fn layer(&self) -> Option<u32> {
        let (number, _) = self.name.strip_prefix("blk.")?.split_once('.')?;
        number.parse().ok()
    }

    pub fn is_output(&self) -> bool {
        self.role == Role::Tied || self.name == OUTPUT
    }

    /// Whether one of our kernels multiplies by this weight.
    pub fn has_own_kernel(&self, setup: &Setup) -> bool {
        const TYPES: &str =
            "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4";
        setup.has_own_kernels && TYPES.split(' ').any(|name| name == self.tensor_type.name)
    }

    /// Whether this kind of CPU multiplies from a repacked copy of the weight.
    pub fn is_repacked(&self, setup: &Setup) -> bool {
        if setup.has_own_kernels {
            return self.role != Role::Table && self.dims.len() > 1 && self.has_own_kernel(setup);
        }
        let types: &[_] = if cfg!(target_arch = "aarch64") {
            &["Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_NL", "MXFP4"]
        } else {
            &["Q4_0", "Q4_K", "Q2_K", "IQ4_NL", "MXFP4"]
        };
        let fills_groups = self.dims.get(1).is_some_and(|rows| rows.is_multiple_of(8));
        self.role != Role::Table && fills_groups && types.contains(&self.tensor_type.name)
    }
}
