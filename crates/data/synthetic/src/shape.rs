//! The shapes of Llama models, and the tensors that `llama-quantize` gives them at Q4_K_M.

use models::gguf::{Metadata, TensorSpec, Value};

use super::vocabulary;
use super::weights::Encoding;

/// `LLAMA_FTYPE_MOSTLY_Q4_K_M`.
const FILE_TYPE: u32 = 15;
/// The spread of the logits. It is about a trained model's, so that sampling has a real choice.
const LOGIT_SPREAD: f32 = 2.0;
/// The gain of the queries, which sharpens attention. Uniform attention would add the same average at
/// every step, until text repeats.
const QUERY_GAIN: f32 = 2.0;
/// The gain of attention's output. It lets the context sway the next token without drowning the last one.
const ATTENTION_GAIN: f32 = 0.3;
/// The spread of the embeddings, which is small beside what the layers add. Tied embeddings would
/// otherwise have two tokens predict each other.
const EMBEDDING_SPREAD: f32 = 0.2;

#[derive(Clone, Copy, Debug)]
pub struct ModelShape {
    pub name: &'static str,
    layers: u16,
    width: u16,
    feed_forward: u16,
    heads: u16,
    kv_heads: u16,
    vocabulary: u32,
    context: u32,
    /// Whether the embeddings are the output matrix too.
    tied: bool,
    /// The experts of a layer, half of which a token uses. A dense model has 1.
    experts: u16,
}

#[derive(Debug)]
pub struct Tensor {
    name: String,
    pub columns: u64,
    /// The rows of all its experts.
    pub rows: u64,
    experts: u16,
    pub encoding: Encoding,
    /// The root mean square of its values.
    pub spread: f32,
    /// The number of leading rows that are zero.
    pub zero_rows: u64,
}

impl ModelShape {
    /// A shape for tests, then Llama 3.2 1B and 3B, Llama 2 7B and Llama 3.1 70B, then Qwen3 30B-A3B's
    /// depth and width with 16 of its 128 experts.
    #[rustfmt::skip]
    pub const ALL: [Self; 6] = [
        Self { name: "tiny", layers: 4, width: 256, feed_forward: 768, heads: 4, kv_heads: 2, vocabulary: 20_480, context: 32_768, tied: true, experts: 1 },
        Self { name: "1b", layers: 16, width: 2048, feed_forward: 8192, heads: 32, kv_heads: 8, vocabulary: 128_256, context: 131_072, tied: true, experts: 1 },
        Self { name: "3b", layers: 28, width: 3072, feed_forward: 8192, heads: 24, kv_heads: 8, vocabulary: 128_256, context: 131_072, tied: true, experts: 1 },
        Self { name: "7b", layers: 32, width: 4096, feed_forward: 11_008, heads: 32, kv_heads: 32, vocabulary: 32_000, context: 4096, tied: false, experts: 1 },
        Self { name: "70b", layers: 80, width: 8192, feed_forward: 28_672, heads: 64, kv_heads: 8, vocabulary: 128_256, context: 131_072, tied: false, experts: 1 },
        Self { name: "moe", layers: 48, width: 2048, feed_forward: 768, heads: 32, kv_heads: 4, vocabulary: 151_936, context: 32_768, tied: false, experts: 16 },
    ];

    /// The shape that checks kernels. It is not Q4_K_M: its feed-forward matrices have every type of
    /// weights, as an error there reaches the logits at full size.
    #[rustfmt::skip]
    pub const MIXED: Self =
        Self { name: "mixed", layers: 8, width: 256, feed_forward: 256, heads: 4, kv_heads: 2, vocabulary: 1024, context: 4096, tied: true, experts: 1 };

    /// The shape in [`Self::ALL`] of that name, in either case.
    pub fn named(name: &str) -> Option<Self> {
        let mut shapes = Self::ALL.into_iter();
        shapes.find(|shape| shape.name.eq_ignore_ascii_case(name))
    }

    pub(super) fn metadata(&self) -> Metadata {
        let count = |count: u16| Value::U32(count.into());
        let name = format!("synthetic {}", self.name);
        let model = [
            ("general.architecture", "llama".into()),
            ("general.name", name.into()),
            ("general.file_type", FILE_TYPE.into()),
            ("llama.block_count", count(self.layers)),
            ("llama.context_length", self.context.into()),
            ("llama.embedding_length", count(self.width)),
            ("llama.feed_forward_length", count(self.feed_forward)),
            ("llama.attention.head_count", count(self.heads)),
            ("llama.attention.head_count_kv", count(self.kv_heads)),
            ("llama.attention.layer_norm_rms_epsilon", 1e-5_f32.into()),
        ];
        let mixture = [
            ("llama.expert_count", count(self.experts)),
            ("llama.expert_used_count", count(self.experts / 2)),
        ];
        let mixture = mixture.into_iter().filter(|_| self.experts > 1);
        let all = (model.into_iter().chain(mixture)).chain(vocabulary::keys(self.vocabulary));
        all.map(|(key, value)| (key.into(), value)).collect()
    }

    /// The model's tensors. Most matrices keep the size of their input, so activations neither vanish
    /// nor overflow.
    pub(super) fn tensors(&self) -> Vec<Tensor> {
        let (width, hidden) = (self.width, self.feed_forward);
        let kv = width / self.heads * self.kv_heads;
        let table = |name, encoding| Tensor {
            zero_rows: vocabulary::UNPRINTABLE,
            ..Tensor::new(name, width, self.vocabulary, encoding, EMBEDDING_SPREAD)
        };
        let norm = |name: &str, spread| Tensor::new(name, width, 1, Encoding::F32, spread);

        let mut tensors = if self.tied {
            vec![table("token_embd", Encoding::Q6K)]
        } else {
            vec![
                table("token_embd", Encoding::Q4K),
                table("output", Encoding::Q6K),
            ]
        };
        let unscaled_logits = EMBEDDING_SPREAD * f32::from(width).sqrt();
        tensors.push(norm("output_norm", LOGIT_SPREAD / unscaled_logits));
        for layer in 0..self.layers {
            let name = |part| format!("blk.{layer}.{part}");
            let matrix = |part, columns: u16, rows: u16, encoding, gain: f32| {
                let spread = gain / f32::from(columns).sqrt();
                Tensor::new(&name(part), columns, rows.into(), encoding, spread)
            };
            let feed_forward = |part, columns, rows, encoding| {
                matrix(part, columns, rows, encoding, 1.0).for_each_of(self.experts)
            };
            let [values, up, down] = self.encodings(layer);
            tensors.extend([
                norm(&name("attn_norm"), 1.0),
                matrix("attn_q", width, width, Encoding::Q4K, QUERY_GAIN),
                matrix("attn_k", width, kv, Encoding::Q4K, 1.0),
                matrix("attn_v", width, kv, values, 1.0),
                matrix("attn_output", width, width, Encoding::Q4K, ATTENTION_GAIN),
                norm(&name("ffn_norm"), 1.0),
                feed_forward("ffn_gate", width, hidden, up),
                feed_forward("ffn_up", width, hidden, up),
                feed_forward("ffn_down", hidden, width, down),
            ]);
            if self.experts > 1 {
                tensors.push(matrix(
                    "ffn_gate_inp",
                    width,
                    self.experts,
                    Encoding::F32,
                    1.0,
                ));
            }
        }
        tensors
    }

    /// The encodings of a layer's `attn_v`, of its `ffn_gate` and `ffn_up`, and of its `ffn_down`.
    fn encodings(&self, layer: u16) -> [Encoding; 3] {
        if self.name == Self::MIXED.name {
            let [up, down] = Encoding::ALL.as_chunks().0[usize::from(layer)];
            [down, up, down]
        } else if plan::gets_more_bits(layer.into(), self.layers.into()) {
            [Encoding::Q6K, Encoding::Q4K, Encoding::Q6K]
        } else if self.layers == 80 {
            // The quantiser takes this for the 70B model, whose values are few.
            [Encoding::Q5K, Encoding::Q4K, Encoding::Q4K]
        } else {
            [Encoding::Q4K; 3]
        }
    }
}

impl Tensor {
    pub fn new(name: &str, columns: u16, rows: u32, encoding: Encoding, spread: f32) -> Self {
        Self {
            name: format!("{name}.weight"),
            columns: columns.into(),
            rows: rows.into(),
            experts: 1,
            encoding,
            spread,
            zero_rows: 0,
        }
    }

    /// This matrix once for each expert, as one tensor.
    fn for_each_of(self, experts: u16) -> Self {
        if experts == 1 {
            return self;
        }
        Self {
            name: self.name.replace(".weight", "_exps.weight"),
            rows: self.rows * u64::from(experts),
            experts,
            ..self
        }
    }

    pub fn spec(&self) -> TensorSpec {
        let experts = u64::from(self.experts);
        let dims = [self.columns, self.rows / experts, experts];
        TensorSpec {
            name: self.name.clone(),
            dims: dims.into_iter().filter(|&size| size > 1).collect(),
            tensor_type: self.encoding.tensor_type(),
        }
    }

    pub fn row_bytes(&self) -> u64 {
        let bytes = self.encoding.tensor_type().bytes(&[self.columns]);
        bytes.expect("every shape's rows are whole blocks")
    }

    pub fn bytes(&self) -> u64 {
        self.rows * self.row_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_are_as_large_as_the_real_models() {
        let real = [(1.236, 0.80), (3.213, 2.01), (6.738, 4.08), (70.55, 42.51)];
        for (shape, (parameters, bytes)) in ModelShape::ALL[1..].iter().zip(real) {
            let is = |billions: f64, of: fn(&Tensor) -> u64| {
                let sum: u64 = shape.tensors().iter().map(of).sum();
                (sum as f64 / 1e9 / billions - 1.0).abs() < 0.002
            };
            assert!(is(parameters, |t| t.columns * t.rows), "{}", shape.name);
            assert!(is(bytes, Tensor::bytes), "{}", shape.name);
        }
    }

    #[test]
    fn a_mixture_has_a_router_and_its_experts_in_a_third_dimension() {
        let tensors = ModelShape::named("moe").unwrap().tensors();
        let dims = |name| {
            tensors
                .iter()
                .find(|it| it.name == name)
                .unwrap()
                .spec()
                .dims
        };
        assert_eq!(dims("blk.47.ffn_gate_inp.weight"), [2048, 16]);
        assert_eq!(dims("blk.47.ffn_down_exps.weight"), [768, 2048, 16]);
    }

    #[test]
    fn one_shape_has_every_type_that_has_a_kernel() {
        let tensors = ModelShape::MIXED.tensors();
        for &r#type in ggml_sys::Type::ALL {
            let has_it = |it: &Tensor| {
                it.name.contains("ffn") && it.rows > 1 && it.encoding as u32 == r#type as u32
            };
            let has_kernel = kernels::Format::of(r#type).is_some();
            assert_eq!(tensors.iter().any(has_it), has_kernel, "{type:?}");
        }
    }

    #[test]
    fn no_tensor_needs_padding() {
        let shapes = ModelShape::ALL.iter().chain([&ModelShape::MIXED]);
        let mut tensors = shapes.flat_map(ModelShape::tensors);
        assert!(tensors.all(|tensor| tensor.bytes().is_multiple_of(32)));
    }
}
