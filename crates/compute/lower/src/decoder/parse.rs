//! Recognises a [`Decoder`], from each attention backwards.

use check::{Graph, View};
use ggml_sys::{FLAG_OUTPUT, Op, Type};

use super::trace::{Trace, heads, weight};
use super::{Batch, Decoder, Locate, Outputs, cache};
use crate::model::{
    AfterAttention, Heads, Layer, Linear, Mismatch, Model, Norm, OutputLayer, need,
};
use crate::nodes::Nodes;
use crate::rows::is_swiglu;
use crate::{Rope, attention};

/// The tensors from which a layer goes on after its attention.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Ends {
    attention: usize,
    residual: usize,
}

/// A layer up to its attention.
struct Attended {
    layer: Layer,
    /// What must be the same in all layers.
    common: (Heads, Batch),
    /// The KV cache's keys and values.
    tables: [View; 2],
    ends: Ends,
}

/// The queries or the keys, from the product's input to RoPE.
struct Rotated {
    rope: Rope,
    norm: Option<Norm>,
    linear: Linear,
    input: usize,
}

impl Decoder {
    pub fn of(graph: &Graph, locate: Locate) -> Result<Self, Mismatch> {
        let tensors = graph.topology().tensors();
        let computing = Vec::from_iter((0..tensors.len()).filter(|&it| tensors[it].computes()));
        let with_op =
            |op| Vec::from_iter(computing.iter().copied().filter(|&it| tensors[it].op == op));
        let (attentions, stores) = (with_op(Op::FlashAttnExt), with_op(Op::SetRows));
        let has_cache = !attentions.is_empty() && stores.len() == 2 * attentions.len();
        need(has_cache, "no flash attention over a KV cache")?;
        let mut trace = Trace {
            nodes: Nodes::new(graph),
            passed: vec![false; tensors.len()],
            locate,
        };

        let first = trace.layer(attentions[0], [stores[0], stores[1]])?;
        let (mut layers, mut tables, mut ends) =
            (vec![first.layer], first.tables.to_vec(), first.ends);
        let (words, _) = trace.gather(ends.residual)?;
        let embeddings = weight(trace.given(ends.residual, 0)?, locate)?;
        for (&attention, &stores) in attentions.iter().zip(stores.as_chunks().0).skip(1) {
            let next = trace.layer(attention, stores)?;
            need(
                next.common == first.common,
                "layers with different masks or RoPEs",
            )?;
            let (rest, picks) = trace.after_attention(next.ends.residual, ends)?;
            need(picks.is_none(), "tokens that stop before the last layer")?;
            set_rest(&mut layers, rest);
            layers.push(next.layer);
            tables.extend(next.tables);
            ends = next.ends;
        }

        let last = computing[computing.len() - 1];
        let is_empty_output =
            |it: &check::Tensor| it.flags & FLAG_OUTPUT != 0 && it.layout.is_empty();
        let (outputs, output) = if tensors[last..].iter().any(is_empty_output) {
            // llama.cpp still multiplies the last attention, though it then picks no token.
            let is_dead = trace.linear(last)?.1 == ends.attention;
            need(is_dead, "results beside the KV cache")?;
            (None, None)
        } else {
            let (outputs, output, rest) = trace.outputs(last, ends)?;
            set_rest(&mut layers, rest);
            (Some(outputs), Some(output))
        };

        let kept = outputs.iter().flat_map(|it| it.results.map(|it| it.tensor));
        let kept = Vec::from_iter(kept);
        let is_private = |it: usize| match outputs {
            Some(_) => trace.nodes.stays_inside(it),
            None => tensors[it].flags & FLAG_OUTPUT == 0,
        };
        let are_passed = computing.iter().all(|&it| trace.passed[it]);
        need(are_passed, "ops beside the decoder's")?;
        let mut intermediates =
            (0..tensors.len()).filter(|it| trace.passed[*it] && !kept.contains(it));
        need(intermediates.all(is_private), "intermediates that are read")?;

        let (heads, batch) = first.common;
        let decoder = Self {
            model: Model {
                embeddings,
                heads,
                layers,
                output,
            },
            cache: cache::of_tables(&tables)?,
            words,
            batch,
            outputs,
        };
        let mut results = decoder.outputs.iter().flat_map(|it| it.results);
        let are_apart = results.all(|it| it.extent.buffer != decoder.cache.0);
        need(are_apart, "outputs in the buffer of its KV cache")?;
        need(decoder.has_fitting_shapes(), "shapes that do not fit")?;
        Ok(decoder)
    }

    /// Checks from the views alone all that [`Decoder`] promises of their shapes, whatever the graph's
    /// intermediates have claimed.
    fn has_fitting_shapes(&self) -> bool {
        let (batch, model) = (&self.batch, &self.model);
        let (tokens, keys) = (
            batch.sequences * batch.per_sequence,
            batch.mask.layout.ne[0],
        );
        let has = |view: &View, elements: u64| {
            view.layout.elements() == elements && view.layout.is_contiguous()
        };
        let outputs_fit = |it: &Outputs| {
            let (count, [logits, normed]) = (it.picks.layout.elements(), &it.results);
            count <= tokens
                && has(logits, count * model.logits())
                && has(normed, count * model.width())
        };
        [&self.words, &batch.positions, &batch.rows]
            .iter()
            .all(|view| has(view, tokens))
            && batch.mask.layout.ne[1..] == [batch.per_sequence, 1, batch.sequences]
            && batch
                .cells
                .is_none_or(|it| has(&it, keys * batch.sequences))
            && self.outputs.as_ref().is_none_or(outputs_fit)
    }
}

fn set_rest(layers: &mut [Layer], rest: AfterAttention) {
    layers.last_mut().expect("there is a first layer").rest = Some(rest);
}

impl Trace<'_> {
    /// A layer up to its attention, which is `node`. `stores` write its keys and its values.
    fn layer(&mut self, node: usize, stores: [usize; 2]) -> Result<Attended, Mismatch> {
        let found = attention::matches(&self.nodes, node).map(|it| it.kernel);
        let attention =
            found.filter(|it| it.sinks.is_none() && it.cap == 0.0 && it.max_bias == 0.0);
        let attention = attention.ok_or(Mismatch("attention with sinks, a soft cap or ALiBi"))?;
        self.pass(node, Op::FlashAttnExt)?;
        let [head_width, per_sequence, count, sequences] = attention.queries.layout.ne;
        let (head, token) = (4 * head_width, 4 * head_width * count);
        let strides = [4, token, head, token.saturating_mul(per_sequence)];
        let is_in_order = cache::has_strides(&attention.queries, strides) && stores[1] < node;
        need(
            is_in_order,
            "rearranged queries, or a cache that is written late",
        )?;

        let [keys, values] = stores.map(|it| self.nodes.view(it).expect("it computes"));
        let placement = cache::placement(&attention, [keys, values])?;
        let mask = self.given(node, 3)?;
        need(mask.layout.ne[0] == attention.key_count(), "a padded mask")?;
        attention.cells.map(|_| self.given(node, 5)).transpose()?;
        stores.iter().for_each(|&it| self.passed[it] = true);

        let query = self.behind_views(node, 0).and_then(|it| self.rotated(it))?;
        let key = self.operand(stores[0], 0).and_then(|it| self.rotated(it))?;
        let (value, input) = self.operand(stores[1], 0).and_then(|it| self.linear(it))?;
        let are_alike = [query.input, key.input] == [input; 2]
            && query.rope == key.rope
            && 2 * query.rope.rotation.pairs as u64 == head_width
            && query.norm.map(|it| it.epsilon) == key.norm.map(|it| it.epsilon);
        need(are_alike, "queries and keys that are made differently")?;
        let (norm, residual) = self.norm(input)?;
        let layer = Layer {
            norm,
            projections: [query.linear, key.linear, value],
            head_norms: query.norm.zip(key.norm).map(Into::into),
            scale: attention.scale,
            rest: None,
        };
        let batch = Batch {
            sequences,
            per_sequence,
            positions: query.rope.positions,
            rows: self.row(stores[0], 1, Type::I64)?,
            mask,
            cells: attention.cells,
            first_row: placement.first_row,
            sequence_rows: placement.sequence_rows,
        };
        let ends = Ends {
            attention: node,
            residual,
        };
        let heads = heads(
            &query.rope,
            [head_width, count, attention.keys.layout.ne[2]],
            self.locate,
        )?;
        Ok(Attended {
            layer,
            common: (heads, batch),
            tables: [keys, values],
            ends,
        })
    }

    fn rotated(&mut self, node: usize) -> Result<Rotated, Mismatch> {
        let (rope, mut node) = self.rope(node)?;
        let mut norm = None;
        if self.nodes.op(node) == Op::Mul {
            let found = self.norm(node)?;
            (norm, node) = (Some(found.0), found.1);
        }
        let (linear, input) = self.linear(node)?;
        Ok(Rotated {
            rope,
            norm,
            linear,
            input,
        })
    }

    /// What lies between `ends` and the layer's result, which is `node`. Also returns the indices of the
    /// tokens that go on, if not all do.
    fn after_attention(
        &mut self,
        node: usize,
        ends: Ends,
    ) -> Result<(AfterAttention, Option<View>), Mismatch> {
        let [down, middle] = self.sum(node)?;
        let (down, glu) = self.linear(down)?;
        self.pass(glu, Op::Glu)?;
        need(is_swiglu(&self.nodes, glu), "a gate other than SwiGLU")?;
        let (gate, gate_input) = self.operand(glu, 0).and_then(|it| self.linear(it))?;
        let (up, input) = self.operand(glu, 1).and_then(|it| self.linear(it))?;
        let (norm, norm_input) = self.norm(input)?;

        let ([mut out, mut residual], mut picks) = (self.sum(middle)?, [None; 2]);
        if self.nodes.op(out) == Op::GetRows {
            let found = [self.gather(out)?, self.gather(residual)?];
            ([out, residual], picks) = (found.map(|it| it.1), found.map(|it| Some(it.0)));
        }
        let (out, attention) = self.linear(out)?;
        let is_connected = (gate_input, norm_input) == (input, middle)
            && picks[0] == picks[1]
            && ends
                == Ends {
                    attention,
                    residual,
                };
        need(is_connected, "layers that are wired differently")?;
        let rest = AfterAttention {
            out,
            norm,
            gate,
            up,
            down,
        };
        Ok((rest, picks[0]))
    }

    /// What lies between the last attention and the logits, which are `node`.
    fn outputs(
        &mut self,
        node: usize,
        ends: Ends,
    ) -> Result<(Outputs, OutputLayer, AfterAttention), Mismatch> {
        let (head, normed) = self.linear(node)?;
        let (norm, result) = self.norm(normed)?;
        let (rest, picks) = self.after_attention(result, ends)?;
        let outputs = Outputs {
            picks: picks.ok_or(Mismatch("no list of the tokens that have outputs"))?,
            results: [node, normed].map(|it| self.nodes.view(it).expect("it was passed")),
        };
        Ok((outputs, OutputLayer { norm, head }, rest))
    }
}
