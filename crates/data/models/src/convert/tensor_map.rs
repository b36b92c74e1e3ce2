//! Maps a decoder's tensors to the engine's names.

use super::config::Config;
use super::family::ExpertNames;
use super::safetensors::Shards;
use super::tensor::{Data, Precision, Rows, Tensor};
use super::tensor_set::TensorSet;
use super::{Error, TaskConfig};

pub(super) fn map_tensors<'a>(
    config: &'a Config,
    task: TaskConfig,
    precision: Precision,
    shards: &'a Shards,
) -> Result<Vec<Tensor<'a>>, Error> {
    // A checkpoint that was saved without its head has no `model.` prefix.
    let short = |name: &str| name.strip_prefix("model.").unwrap_or(name).to_owned();
    let set = TensorSet::new(shards, precision, short);
    let mut map = TensorMap { config, set };
    map.all(task)?;
    if let Some(divisors) = config.rope.divisors(config.head_size) {
        let shape = [divisors.len() as u64];
        map.set
            .add("rope_freqs.weight".into(), &shape, Data::Computed(divisors));
    }
    // Old checkpoints store the rotary frequencies, which the engine computes.
    let is_needless = |name: &str| name.ends_with(".rotary_emb.inv_freq");
    map.set.finish(config.family.class, is_needless)
}

struct TensorMap<'a> {
    config: &'a Config,
    set: TensorSet<'a>,
}

impl<'a> TensorMap<'a> {
    fn all(&mut self, task: TaskConfig) -> Result<(), Error> {
        let hidden = self.config.hidden_size.into();
        let table = [self.config.vocab_size.into(), hidden];
        let mut head = self.set.take("embed_tokens.weight", &table)?;
        self.set
            .add_stored("token_embd.weight".into(), head, Rows::InOrder);
        for layer in 0..self.config.layers {
            self.layer(&format!("layers.{layer}"), &format!("blk.{layer}"))?;
        }
        self.set
            .module("norm", "output_norm", &[hidden], Rows::InOrder)?;

        // The engine uses the input embeddings where it finds no output matrix.
        let optional = self.config.tied_embeddings || matches!(task, TaskConfig::Embedding { .. });
        let own_head = !optional || self.set.has("lm_head.weight");
        if own_head {
            head = self.set.take("lm_head.weight", &table)?;
        }
        match task {
            TaskConfig::Reranking { label_ids } => {
                let data = Data::Stored(vec![head], Rows::Only(label_ids));
                self.set.add("cls.output.weight".into(), &[2, hidden], data);
            }
            _ if own_head => self
                .set
                .add_stored("output.weight".into(), head, Rows::InOrder),
            _ => {}
        }
        Ok(())
    }

    fn layer(&mut self, from: &str, to: &str) -> Result<(), Error> {
        let Config { family, .. } = self.config;
        let hidden = self.config.hidden_size.into();
        let inner = self.config.feed_forward_size.into();
        let head_size = self.config.head_size.into();
        let queries = u64::from(self.config.heads) * head_size;
        let keys = u64::from(self.config.kv_heads) * head_size;
        let plain = Rows::InOrder;
        let rotary = if family.interleaves {
            Rows::Rotary { head_size }
        } else {
            plain
        };

        let mut modules = vec![
            ("input_layernorm", "attn_norm", vec![hidden], plain),
            ("post_attention_layernorm", "ffn_norm", vec![hidden], plain),
            ("self_attn.q_proj", "attn_q", vec![queries, hidden], rotary),
            ("self_attn.k_proj", "attn_k", vec![keys, hidden], rotary),
            ("self_attn.v_proj", "attn_v", vec![keys, hidden], plain),
            (
                "self_attn.o_proj",
                "attn_output",
                vec![hidden, queries],
                plain,
            ),
        ];
        if family.head_norms {
            modules.extend([
                ("self_attn.q_norm", "attn_q_norm", vec![head_size], plain),
                ("self_attn.k_norm", "attn_k_norm", vec![head_size], plain),
            ]);
        }
        match &family.experts {
            Some(names) => self.experts(names, from, to)?,
            None => modules.extend([
                ("mlp.gate_proj", "ffn_gate", vec![inner, hidden], plain),
                ("mlp.up_proj", "ffn_up", vec![inner, hidden], plain),
                ("mlp.down_proj", "ffn_down", vec![hidden, inner], plain),
            ]),
        }
        modules
            .into_iter()
            .try_for_each(|(theirs, ours, shape, rows)| {
                self.set.module(
                    &format!("{from}.{theirs}"),
                    &format!("{to}.{ours}"),
                    &shape,
                    rows,
                )
            })
    }

    fn experts(&mut self, names: &ExpertNames, from: &str, to: &str) -> Result<(), Error> {
        let from = format!("{from}.{}", names.module);
        let hidden = self.config.hidden_size.into();
        let (count, inner) = (
            self.config.experts.count.into(),
            self.config.experts.size.into(),
        );
        let router = self
            .set
            .take(&format!("{from}.gate.weight"), &[count, hidden])?;
        self.set
            .add_stored(format!("{to}.ffn_gate_inp.weight"), router, Rows::InOrder);

        let ours = [
            ("gate", inner, hidden),
            ("up", inner, hidden),
            ("down", hidden, inner),
        ];
        for (theirs, (ours, rows, columns)) in names.gate_up_down.into_iter().zip(ours) {
            let sources = (0..count)
                .map(|expert| format!("{from}.experts.{expert}.{theirs}.weight"))
                .map(|name| self.set.take(&name, &[rows, columns]))
                .collect::<Result<_, _>>()?;
            let data = Data::Stored(sources, Rows::InOrder);
            self.set.add(
                format!("{to}.ffn_{ours}_exps.weight"),
                &[count, rows, columns],
                data,
            );
        }
        Ok(())
    }
}
