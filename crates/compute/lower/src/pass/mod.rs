//! Lowers one pass over a model's weights, for pieces from any VMs, to the CPU's fused steps.
//!
//! The steps do the arithmetic of those that a [`Plan`](crate::Plan) makes of llama.cpp's graph, so a token
//! has the same bits either way. Products take all tokens at once. Attention takes each piece alone.

mod attend;
mod scratch;

use check::View;
use ggml_sys::Type::F32;

use self::attend::Inputs;
pub use self::scratch::{Source, Tensors};
use crate::model::{AfterAttention, CheckedModel, Linear, Norm, Weight};
use crate::plan::PRODUCTS_PER_BYTE;
use crate::{Kernel, Output, Piece, Pipeline, Product, Projection, RowOp, Rows};

#[derive(Debug)]
#[non_exhaustive]
pub struct Pass {
    pub steps: Vec<PassStep>,
    pub tensors: Tensors,
    /// An intermediate that must hold the tokens' embeddings at the start.
    pub embedded: View,
    /// The logits of the tokens that have an output, and their normed vectors.
    pub outputs: Option<[View; 2]>,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct PassStep {
    pub kernel: Kernel,
    /// The bytes of weights or KV cache that the step reads.
    pub bytes: u64,
    /// The step's time, as the bytes that could be read in that time.
    pub cost: u64,
}

struct Builder<'a> {
    model: &'a CheckedModel,
    tensors: Tensors,
    steps: Vec<PassStep>,
}

/// The intermediates of the part of a layer after its attention, with a row for each token that goes on.
#[derive(Clone, Copy)]
struct Buffers {
    attended: View,
    residual: View,
    /// Each is as wide as any other intermediate.
    spare: [View; 2],
}

impl Pass {
    /// `pieces` must have been checked for `model`. There is at least one.
    pub fn new(model: &CheckedModel, pieces: &[Piece]) -> Self {
        let (mut tensors, mut count) = (Tensors::default(), 0);
        let inputs = Vec::from_iter(pieces.iter().map(|piece| {
            let first = count;
            count += piece.tokens.len() as u64;
            Inputs::new(piece, first, &mut tensors)
        }));
        let (heads, widest) = (model.heads, model.hidden().max(model.width()));
        let mut allocate = |width| tensors.allocate(F32, width, count);
        let qkv = [heads.query_width(), heads.kv_width(), heads.kv_width()].map(&mut allocate);
        let all = Buffers {
            attended: allocate(heads.query_width()),
            residual: allocate(model.width()),
            spare: [widest; 2].map(allocate),
        };
        let mut builder = Builder {
            model,
            tensors,
            steps: Vec::new(),
        };
        let tokens = pieces.iter().flat_map(|it| it.tokens);
        let picks = Vec::from_iter(
            (0..)
                .zip(tokens)
                .filter(|it| it.1.has_output)
                .map(|it| it.0),
        );
        let mut buffers = all;
        for (number, layer) in (0..).zip(&model.layers) {
            let products = layer.projections.iter().zip(qkv);
            let products = Vec::from_iter(products.map(|(it, to)| builder.product(it, to)));
            builder.project(all.residual, Some(&layer.norm), products);
            for inputs in &inputs {
                builder.store(number, layer, inputs, &qkv);
            }
            let is_last = number + 1 == model.layers.len() as u64;
            let Some(rest) = layer.rest.filter(|_| !is_last || !picks.is_empty()) else {
                break;
            };
            for inputs in &inputs {
                builder.attend(number, layer, inputs, [&qkv[0], &all.attended]);
            }
            if is_last && picks.len() as u64 != count {
                buffers.attended = builder.gather(&all.attended, &picks);
                buffers.residual = builder.gather(&all.residual, &picks);
            }
            builder.finish_layer(&rest, buffers);
        }
        let output = model.output.filter(|_| !picks.is_empty());
        let outputs = output.map(|it| builder.output(&it.norm, &it.head, buffers.residual));
        Self {
            steps: builder.steps,
            tensors: builder.tensors,
            embedded: all.residual,
            outputs,
        }
    }
}

impl Builder<'_> {
    fn finish_layer(&mut self, rest: &AfterAttention, buffers: Buffers) {
        let Buffers {
            attended,
            residual,
            spare,
        } = buffers;
        let shaped = |builder: &mut Self, place: &View, width: u64| {
            let layout = scratch::dense(F32, [width, residual.layout.ne[1], 1, 1]);
            builder.tensors.within(place, 0, layout)
        };
        let [hidden, up] = spare.map(|it| shaped(self, &it, rest.up.weights.rows));
        let term = shaped(self, &spare[1], self.model.width());
        self.add_to(residual, &rest.out, attended, term);
        let mut gate = self.product(&rest.gate, hidden);
        if rest.gate.bias.or(rest.up.bias).is_none() {
            gate.gate = Some(std::mem::replace(
                &mut gate.weights,
                self.weight(&rest.up.weights),
            ));
            self.project(residual, Some(&rest.norm), vec![gate]);
        } else {
            let products = vec![gate, self.product(&rest.up, up)];
            self.project(residual, Some(&rest.norm), products);
            self.rows(hidden, vec![RowOp::Gate(up)], hidden);
        }
        self.add_to(residual, &rest.down, hidden, term);
    }

    /// Adds a product to the residual. One with a bias goes to `term` first.
    fn add_to(&mut self, residual: View, linear: &Linear, input: View, term: View) {
        let mut product = self.product(linear, term);
        if linear.bias.is_none() {
            (product.addend, product.result) = (Some(residual), residual);
            return self.project(input, None, vec![product]);
        }
        self.project(input, None, vec![product]);
        self.rows(term, vec![RowOp::Add(residual)], residual);
    }

    fn output(&mut self, norm: &Norm, head: &Linear, residual: View) -> [View; 2] {
        let widths = [self.model.logits(), self.model.width()];
        let [logits, normed] =
            widths.map(|it| self.tensors.allocate(F32, it, residual.layout.ne[1]));
        let (ops, product) = (self.norm(norm).into(), self.product(head, logits));
        self.rows(residual, ops, normed);
        self.project(normed, None, vec![product]);
        [logits, normed]
    }

    /// A copy of some rows.
    fn gather(&mut self, whole: &View, picks: &[u64]) -> View {
        let picked = (self.tensors).allocate(F32, whole.layout.ne[0], picks.len() as u64);
        for (to, &from) in (0..).zip(picks) {
            let from = self.tensors.rows(whole, from..from + 1);
            let to = self.tensors.rows(&picked, to..to + 1);
            self.rows(from, Vec::new(), to);
        }
        picked
    }

    fn product(&mut self, linear: &Linear, result: View) -> Product {
        Product {
            weights: self.weight(&linear.weights),
            gate: None,
            addend: linear.bias.map(|it| self.weight(&it)),
            result,
        }
    }

    fn project(&mut self, input: View, norm: Option<&Norm>, products: Vec<Product>) {
        let matrices = || {
            products
                .iter()
                .flat_map(|it| it.gate.iter().chain([&it.weights]))
        };
        let bytes = matrices().map(|it| it.extent.size).sum();
        let elements: u64 = matrices().map(|it| it.layout.elements()).sum();
        let ops = norm.map_or(Vec::new(), |it| self.norm(it).into());
        let projection = Projection {
            input: Pipeline { input, ops },
            experts: None,
            products,
        };
        self.push(
            Kernel::Projection(projection),
            bytes,
            elements * input.layout.ne[1],
        );
    }

    fn rows(&mut self, input: View, ops: Vec<RowOp>, result: View) {
        let (pipeline, output) = (Pipeline { input, ops }, Output::Tensor(result));
        self.push(Kernel::Rows(Rows { pipeline, output }), 0, 0);
    }

    fn norm(&mut self, &Norm { gains, epsilon }: &Norm) -> [RowOp; 2] {
        [
            RowOp::RmsNorm { epsilon },
            RowOp::Multiply(self.weight(&gains)),
        ]
    }

    fn weight(&mut self, weight: &Weight) -> View {
        self.tensors.weight(weight, self.model.files())
    }

    fn push(&mut self, kernel: Kernel, bytes: u64, products: u64) {
        assert!(kernel.is_sound(), "a pass keeps its intermediates apart");
        let cost = bytes.max(products / PRODUCTS_PER_BYTE);
        self.steps.push(PassStep {
            kernel,
            bytes,
            cost,
        });
    }
}
