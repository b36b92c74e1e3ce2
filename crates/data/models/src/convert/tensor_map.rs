//! Maps a checkpoint's tensors to the engine's names.

use std::collections::BTreeMap;

use super::config::Config;
use super::family::ExpertNames;
use super::safetensors::{self, Shards};
use super::tensor::{Data, Precision, Rows, Tensor};
use super::{Conversion, Error, TaskConfig};

/// The router, which picks the experts for a token.
const ROUTER: &str = "ffn_gate_inp.weight";

/// Finds every tensor that the conversion needs. A missing, misshapen or extra tensor is an error,
/// since the model would load and then generate nonsense.
pub(super) fn map_tensors<'a>(
    conversion: &'a Conversion,
    shards: &'a Shards,
) -> Result<Vec<Tensor<'a>>, Error> {
    let config = &conversion.config;
    // A checkpoint that was saved without its head has no `model.` prefix.
    let short = |name: &'a String| name.strip_prefix("model.").unwrap_or(name);
    let unused = shards.0.iter().map(|(name, tensor)| (short(name), tensor));
    let mut map = TensorMap {
        config,
        precision: conversion.precision,
        unused: unused.collect(),
        tensors: Vec::new(),
    };
    map.all(conversion.task)?;
    if let Some(divisors) = config.rope.divisors(config.head_size) {
        let shape = [divisors.len() as u64];
        map.add("rope_freqs.weight".into(), &shape, Data::Computed(divisors));
    }

    // Old checkpoints store the rotary frequencies, which the engine computes.
    let mut left_over = map.unused.into_keys();
    match left_over.find(|name| !name.ends_with(".rotary_emb.inv_freq")) {
        Some(name) => Err(Error::tensor(
            name,
            format!("is no part of a {}", config.family.class),
        )),
        None => Ok(map.tensors),
    }
}

struct TensorMap<'a> {
    config: &'a Config,
    precision: Precision,
    unused: BTreeMap<&'a str, &'a safetensors::Tensor>,
    tensors: Vec<Tensor<'a>>,
}

impl<'a> TensorMap<'a> {
    fn all(&mut self, task: TaskConfig) -> Result<(), Error> {
        let hidden = self.config.hidden_size.into();
        let table = [self.config.vocab_size.into(), hidden];
        let mut head = self.take("embed_tokens.weight", &table)?;
        self.add_stored("token_embd.weight".into(), head, Rows::InOrder);
        for layer in 0..self.config.layers {
            self.layer(&format!("layers.{layer}"), &format!("blk.{layer}"))?;
        }
        self.module("norm", "output_norm", &[hidden], Rows::InOrder)?;

        // The engine uses the input embeddings where it finds no output matrix.
        let optional = self.config.tied_embeddings || matches!(task, TaskConfig::Embedding { .. });
        let own_head = !optional || self.unused.contains_key("lm_head.weight");
        if own_head {
            head = self.take("lm_head.weight", &table)?;
        }
        match task {
            TaskConfig::Reranking { label_ids } => {
                let data = Data::Stored(vec![head], Rows::Only(label_ids));
                self.add("cls.output.weight".into(), &[2, hidden], data);
            }
            _ if own_head => self.add_stored("output.weight".into(), head, Rows::InOrder),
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
                self.module(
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
        let router = self.take(&format!("{from}.gate.weight"), &[count, hidden])?;
        self.add_stored(format!("{to}.{ROUTER}"), router, Rows::InOrder);

        let ours = [
            ("gate", inner, hidden),
            ("up", inner, hidden),
            ("down", hidden, inner),
        ];
        for (theirs, (ours, rows, columns)) in names.gate_up_down.into_iter().zip(ours) {
            let sources = (0..count)
                .map(|expert| format!("{from}.experts.{expert}.{theirs}.weight"))
                .map(|name| self.take(&name, &[rows, columns]))
                .collect::<Result<_, _>>()?;
            let data = Data::Stored(sources, Rows::InOrder);
            self.add(
                format!("{to}.ffn_{ours}_exps.weight"),
                &[count, rows, columns],
                data,
            );
        }
        Ok(())
    }

    /// Adds a weight, and its bias if it has one.
    fn module(&mut self, from: &str, to: &str, shape: &[u64], rows: Rows) -> Result<(), Error> {
        let weight = self.take(&format!("{from}.weight"), shape)?;
        self.add_stored(format!("{to}.weight"), weight, rows);
        let bias = format!("{from}.bias");
        if shape.len() == 2 && self.unused.contains_key(bias.as_str()) {
            let bias = self.take(&bias, &shape[..1])?;
            self.add_stored(format!("{to}.bias"), bias, rows);
        }
        Ok(())
    }

    fn take(&mut self, name: &str, shape: &[u64]) -> Result<&'a safetensors::Tensor, Error> {
        let source = self.unused.remove(name);
        let source = source.ok_or_else(|| Error::tensor(name, "is missing"))?;
        if source.shape != shape {
            let reason = format!("has the shape {:?} instead of {shape:?}", source.shape);
            return Err(Error::tensor(name, reason));
        }
        Ok(source)
    }

    fn add_stored(&mut self, name: String, source: &'a safetensors::Tensor, rows: Rows) {
        self.add(name, &source.shape, Data::Stored(vec![source], rows));
    }

    fn add(&mut self, name: String, shape: &[u64], data: Data<'a>) {
        // Element-wise operations want F32, and rounding a router would change its choices.
        let exact = shape.len() == 1 || name.ends_with(ROUTER);
        self.tensors.push(Tensor {
            name,
            shape: shape.to_vec(),
            precision: if exact {
                Precision::F32
            } else {
                self.precision
            },
            data,
        });
    }
}
