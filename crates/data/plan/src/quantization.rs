//! Estimates a model's size at another quantisation, by the main rules of `llama-quantize`.

use models::gguf::TensorType;

use crate::ModelProfile;
use crate::profile::Weight;

const fn by_id(id: u32) -> TensorType {
    TensorType::from_id(id).unwrap()
}

const Q4_0: TensorType = by_id(2);
const Q4_1: TensorType = by_id(3);
const Q5_0: TensorType = by_id(6);
const Q5_1: TensorType = by_id(7);
const Q8_0: TensorType = by_id(8);
const Q2_K: TensorType = by_id(10);
const Q3_K: TensorType = by_id(11);
pub(crate) const Q4_K: TensorType = by_id(12);
const Q5_K: TensorType = by_id(13);
const Q6_K: TensorType = by_id(14);
const IQ4_NL: TensorType = by_id(20);
const IQ3_S: TensorType = by_id(21);
const IQ4_XS: TensorType = by_id(23);

/// The ends of the names of the matrices that the quantiser leaves as they are.
const UNTOUCHED: [&str; 3] = [
    "ffn_gate_inp.weight",
    "position_embd.weight",
    "token_types.weight",
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    pub name: &'static str,
    usual: TensorType,
    finer: Finer,
}

/// The tensors that get a finer type, as they lose most by rounding.
#[derive(Clone, Copy, Debug)]
enum Finer {
    None,
    /// The values and the down projection, in the layers of [`gets_more_bits`].
    SomeLayers(TensorType),
    /// The same, in the first eighth of the layers.
    FirstLayers(TensorType),
    /// Those, and the values and the output of every attention.
    Attention(TensorType),
    /// The values, the attention's output and the down projection, in all layers.
    AllLayers(TensorType),
}

/// Whether Q4_K_M and Q5_K_M spend more on a layer: they do on the first and the last eighth, and
/// on every third between.
pub fn gets_more_bits(layer: u64, layers: u64) -> bool {
    let middle = layers / 8..layers * 7 / 8;
    !middle.contains(&layer) || (layer - middle.start) % 3 == 2
}

impl Recipe {
    /// The common quantisations, the most accurate first.
    pub const ALL: [Self; 7] = [
        Self::new("F16", TensorType::F16, Finer::None),
        Self::new("Q8_0", Q8_0, Finer::None),
        Self::new("Q6_K", Q6_K, Finer::None),
        Self::new("Q5_K_M", Q5_K, Finer::SomeLayers(Q6_K)),
        Self::new("Q4_K_M", Q4_K, Finer::SomeLayers(Q6_K)),
        Self::new("Q3_K_M", Q3_K, Finer::AllLayers(Q4_K)),
        Self::new("Q2_K", Q2_K, Finer::AllLayers(Q3_K)),
    ];
    /// The other quantisations that a pull can make.
    const RARE: [Self; 12] = [
        Self::new("Q5_K_S", Q5_K, Finer::None),
        Self::new("Q5_1", Q5_1, Finer::None),
        Self::new("Q5_0", Q5_0, Finer::None),
        Self::new("Q4_K_S", Q4_K, Finer::FirstLayers(Q5_K)),
        Self::new("Q4_1", Q4_1, Finer::None),
        Self::new("Q4_0", Q4_0, Finer::None),
        Self::new("IQ4_NL", IQ4_NL, Finer::FirstLayers(Q5_K)),
        Self::new("IQ4_XS", IQ4_XS, Finer::FirstLayers(Q5_K)),
        Self::new("Q3_K_L", Q3_K, Finer::AllLayers(Q5_K)),
        Self::new("Q3_K_S", Q3_K, Finer::None),
        Self::new("IQ3_M", IQ3_S, Finer::Attention(Q4_K)),
        Self::new("IQ3_S", IQ3_S, Finer::None),
    ];

    const fn new(name: &'static str, usual: TensorType, finer: Finer) -> Self {
        Self { name, usual, finer }
    }

    pub fn named(name: &str) -> Option<Self> {
        let mut all = Self::ALL.into_iter().chain(Self::RARE);
        all.find(|recipe| recipe.name == name)
    }

    pub fn apply(self, model: &ModelProfile) -> ModelProfile {
        let mut model = model.clone();
        let layers = model.blocks as u64;
        let is_quantized = |it: &&mut Weight| {
            it.dims.len() > 1 && !UNTOUCHED.iter().any(|end| it.name.ends_with(end))
        };
        for weight in model.weights.iter_mut().filter(is_quantized) {
            let wanted = self.choose(weight, layers);
            let mut choices = [wanted, for_short_rows(wanted), TensorType::F16].into_iter();
            if let Some((chosen, bytes)) =
                choices.find_map(|it| Some((it, it.bytes(&weight.dims)?)))
            {
                (weight.tensor_type, weight.bytes) = (chosen, bytes as f64);
            }
        }
        model
    }

    fn choose(self, weight: &Weight, layers: u64) -> TensorType {
        if weight.is_output() && !matches!(self.usual, TensorType::F16 | Q8_0) {
            return Q6_K;
        }
        let is = |part| weight.name.contains(part);
        let is_values = is("attn_v") || is("attn_qkv");
        let is_attention = is_values || is("attn_output");
        let layer = weight.layer().filter(|_| is_values || is("ffn_down"));
        let layer = layer.map(u64::from);
        let is_early = layer.is_some_and(|layer| layer < layers / 8);
        match self.finer {
            Finer::SomeLayers(finer) if layer.is_some_and(|it| gets_more_bits(it, layers)) => finer,
            Finer::FirstLayers(finer) if is_early => finer,
            Finer::Attention(finer) if is_early || is_attention => finer,
            Finer::AllLayers(finer) if is_attention || is("ffn_down") => finer,
            _ => self.usual,
        }
    }
}

/// The fallback type for a tensor whose rows are not multiples of 256.
fn for_short_rows(wanted: TensorType) -> TensorType {
    match wanted {
        Q2_K | Q3_K => Q4_0,
        IQ3_S | IQ4_XS => IQ4_NL,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        _ => Q8_0,
    }
}
