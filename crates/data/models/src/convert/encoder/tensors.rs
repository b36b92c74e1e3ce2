//! Maps an encoder's tensors to the engine's names.

use std::iter::zip;

use super::Encoder;
use crate::convert::Error;
use crate::convert::safetensors::{self, Shards};
use crate::convert::tensor::{Data, Precision, Rows, Tensor};
use crate::convert::tensor_set::TensorSet;
use crate::task::pooling;

/// The beginnings of the names in heads that only training uses, or that an embedder has kept from it.
const OTHER_HEADS: [&str; 4] = ["pooler.", "classifier.", "cls.", "lm_head."];

impl Encoder {
    pub(in crate::convert) fn map_tensors<'a>(
        &self,
        precision: Precision,
        shards: &'a Shards,
    ) -> Result<Vec<Tensor<'a>>, Error> {
        let mut set = TensorSet::new(shards, precision, modern_name);
        self.embeddings(&mut set)?;
        for layer in 0..self.sizes.num_hidden_layers {
            self.layer(&mut set, layer)?;
        }
        if self.pooling == pooling::RANK {
            // Both have a dense layer and a tanh before the score, under different names.
            let (dense, score) = match self.class {
                "Bert" => ("pooler.dense", "classifier"),
                _ => ("classifier.dense", "classifier.out_proj"),
            };
            let hidden = self.sizes.hidden_size.into();
            with_bias(&mut set, dense, "cls", &[hidden, hidden])?;
            with_bias(&mut set, score, "cls.output", &[1, hidden])?;
        }
        let is_needless = |name: &str| OTHER_HEADS.iter().any(|head| name.starts_with(head));
        set.finish(self.class, is_needless)
    }

    fn embeddings(&self, set: &mut TensorSet<'_>) -> Result<(), Error> {
        let (sizes, hidden) = (&self.sizes, self.sizes.hidden_size.into());
        let mut table = |name, rows: u32| {
            let name = format!("embeddings.{name}_embeddings.weight");
            set.take(&name, &[rows.into(), hidden])
        };
        let words = table("word", sizes.vocab_size)?;
        let positions = table("position", sizes.max_position_embeddings)?;
        let types = table("token_type", sizes.type_vocab_size)?;

        let name = "token_embd.weight".into();
        if self.marks_second_text {
            // The engine gives every token the first type. So each has a twin, with the difference built in.
            let data = Data::Doubled(words, self.type_difference(types)?);
            set.add(name, &[2 * words.shape[0], hidden], data);
        } else {
            set.add_stored(name, words, Rows::InOrder);
        }
        let (start, count) = (self.first_position.into(), self.context_length.into());
        let data = Data::Stored(vec![positions], Rows::Range { start, count });
        set.add("position_embd.weight".into(), &[count, hidden], data);
        set.add_stored("token_types.weight".into(), types, Rows::InOrder);
        with_bias(set, "embeddings.LayerNorm", "token_embd_norm", &[hidden])
    }

    /// The second type's embedding less the first's.
    fn type_difference(&self, types: &safetensors::Tensor) -> Result<Vec<f32>, Error> {
        let mut rows = [(); 2].map(|()| vec![0.0; self.sizes.hidden_size as usize]);
        zip(0.., &mut rows).try_for_each(|(index, row)| types.read_row(index, row))?;
        let [first, second] = rows;
        Ok(zip(first, second)
            .map(|(first, second)| second - first)
            .collect())
    }

    fn layer(&self, set: &mut TensorSet<'_>, layer: u32) -> Result<(), Error> {
        let hidden = self.sizes.hidden_size.into();
        let inner = self.sizes.intermediate_size.into();
        let modules: [(_, _, &[u64]); 8] = [
            ("attention.self.query", "attn_q", &[hidden, hidden]),
            ("attention.self.key", "attn_k", &[hidden, hidden]),
            ("attention.self.value", "attn_v", &[hidden, hidden]),
            ("attention.output.dense", "attn_output", &[hidden, hidden]),
            ("attention.output.LayerNorm", "attn_output_norm", &[hidden]),
            ("intermediate.dense", "ffn_up", &[inner, hidden]),
            ("output.dense", "ffn_down", &[hidden, inner]),
            ("output.LayerNorm", "layer_output_norm", &[hidden]),
        ];
        modules.into_iter().try_for_each(|(theirs, ours, shape)| {
            let from = format!("encoder.layer.{layer}.{theirs}");
            with_bias(set, &from, &format!("blk.{layer}.{ours}"), shape)
        })
    }
}

/// Adds a module's weight and its bias.
fn with_bias(set: &mut TensorSet<'_>, from: &str, to: &str, shape: &[u64]) -> Result<(), Error> {
    for (part, shape) in [("weight", shape), ("bias", &shape[..1])] {
        let source = set.take(&format!("{from}.{part}"), shape)?;
        set.add_stored(format!("{to}.{part}"), source, Rows::InOrder);
    }
    Ok(())
}

/// A name without the prefix that a head brings, and without TensorFlow's words for a norm's parts.
fn modern_name(name: &str) -> String {
    let short = name.strip_prefix("bert.").or(name.strip_prefix("roberta."));
    (short.unwrap_or(name))
        .replace("LayerNorm.gamma", "LayerNorm.weight")
        .replace("LayerNorm.beta", "LayerNorm.bias")
}
