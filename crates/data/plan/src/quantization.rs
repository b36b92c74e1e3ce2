//! Estimates a model's size at another quantisation, by the main rules of `llama-quantize`.

use models::gguf::TensorType;

use crate::ModelProfile;
use crate::profile::Weight;

const fn by_id(id: u32) -> TensorType {
    TensorType::from_id(id).unwrap()
}

const Q4_0: TensorType = by_id(2);
const Q5_0: TensorType = by_id(6);
const Q5_1: TensorType = by_id(7);
const Q8_0: TensorType = by_id(8);
const Q2_K: TensorType = by_id(10);
const Q3_K: TensorType = by_id(11);
pub(crate) const Q4_K: TensorType = by_id(12);
const Q5_K: TensorType = by_id(13);
const Q6_K: TensorType = by_id(14);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    pub name: &'static str,
    usual: TensorType,
    /// The type for the tensors that lose most by rounding.
    finer: TensorType,
    output: TensorType,
}

/// Whether Q4_K_M and Q5_K_M spend more on a layer: they do on the first and the last eighth, and
/// on every third between.
pub fn gets_more_bits(layer: u64, layers: u64) -> bool {
    let middle = layers / 8..layers * 7 / 8;
    !middle.contains(&layer) || (layer - middle.start) % 3 == 2
}

impl Recipe {
    /// The common quantisations, the most accurate first.
    #[rustfmt::skip]
    pub const ALL: [Self; 7] = [
        Self { name: "F16", usual: TensorType::F16, finer: TensorType::F16, output: TensorType::F16 },
        Self { name: "Q8_0", usual: Q8_0, finer: Q8_0, output: Q8_0 },
        Self { name: "Q6_K", usual: Q6_K, finer: Q6_K, output: Q6_K },
        Self { name: "Q5_K_M", usual: Q5_K, finer: Q6_K, output: Q6_K },
        Self { name: "Q4_K_M", usual: Q4_K, finer: Q6_K, output: Q6_K },
        Self { name: "Q3_K_M", usual: Q3_K, finer: Q4_K, output: Q6_K },
        Self { name: "Q2_K", usual: Q2_K, finer: Q3_K, output: Q6_K },
    ];

    pub fn apply(self, model: &ModelProfile) -> ModelProfile {
        let mut model = model.clone();
        let layers = model.blocks as u64;
        for weight in model.weights.iter_mut().filter(|it| it.dims.len() > 1) {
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
        let is = |part| weight.name.contains(part);
        let is_sensitive = is("attn_v") || is("attn_qkv") || is("ffn_down");
        let is_finer = if self.finer == Q6_K {
            is_sensitive
                && weight
                    .layer()
                    .is_some_and(|layer| gets_more_bits(layer.into(), layers))
        } else {
            is_sensitive || is("attn_output")
        };
        match (weight.is_output(), is_finer) {
            (true, _) => self.output,
            (_, true) => self.finer,
            _ => self.usual,
        }
    }
}

/// The fallback type for a tensor whose rows are not multiples of 256.
fn for_short_rows(wanted: TensorType) -> TensorType {
    match wanted {
        Q2_K | Q3_K => Q4_0,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        _ => Q8_0,
    }
}
