//! Writes a decoder's graph as llama.cpp does.

use ggml_sys::Type::{F16, F32, I32, I64};
use ggml_sys::{FLAG_OUTPUT, Op, Type};
use wire::message::{Address, Handle};

use crate::builder::Builder;

/// The buffer of the KV cache.
pub const CACHE: Handle = Handle(3);

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layers: usize,
    pub width: u64,
    pub hidden: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_width: u64,
    pub words: u64,
    /// The type of most matrices, and that of the head, and of `v` and `down` in every other layer.
    pub types: [Type; 2],
    pub is_tied: bool,
    pub has_biases: bool,
    pub has_head_norms: bool,
    /// RoPE on the two halves of a head, with YaRN and divisors, in place of the plain one on neighbours.
    pub has_scaled_rope: bool,
    /// The KV cache has this many sequences, of `cells` each.
    pub streams: u64,
    pub cells: u64,
}

/// The tokens of one graph.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub sequences: u64,
    pub per_sequence: u64,
    pub keys: u64,
    pub outputs: u64,
    /// The first sequence's stream. `None` if each sequence lists its cells, which are in the first stream.
    pub stream: Option<u64>,
}

struct Layer {
    norms: [u16; 2],
    head_norms: Option<[u16; 2]>,
    /// `q`, `k`, `v`, `out`, `gate`, `up` and `down`, each with its bias.
    linears: [(u16, Option<u16>); 7],
    cache: [u16; 2],
}

pub struct Model {
    pub shape: Shape,
    /// The weights, and then the KV cache.
    pub leaves: Builder,
    pub cache: Vec<u16>,
    embeddings: u16,
    divisors: u16,
    layers: Vec<Layer>,
    norm: u16,
    head: u16,
}

/// A graph, with the numbers of its inputs and its outputs.
pub struct PassGraph {
    pub graph: Builder,
    pub words: u16,
    pub positions: u16,
    pub rows: u16,
    pub mask: u16,
    pub cells: Option<u16>,
    pub picks: u16,
    pub normed: u16,
    pub logits: u16,
}

impl Shape {
    pub const SMALL: Self = Self {
        layers: 2,
        width: 256,
        hidden: 256,
        heads: 4,
        kv_heads: 2,
        head_width: 64,
        words: 75,
        types: [Type::Q4_K, Type::Q6_K],
        is_tied: false,
        has_biases: false,
        has_head_norms: false,
        has_scaled_rope: false,
        streams: 2,
        cells: 256,
    };
}

impl Model {
    pub fn new(shape: Shape) -> Self {
        let mut graph = Builder::default();
        let Shape {
            width,
            hidden,
            types,
            ..
        } = shape;
        let [queries, kv] = [shape.heads, shape.kv_heads].map(|it| it * shape.head_width);
        let embeddings = graph.weight(types[usize::from(shape.is_tied)], &[width, shape.words]);
        let head = if shape.is_tied {
            embeddings
        } else {
            graph.weight(types[1], &[width, shape.words])
        };
        let [norm, divisors] = [width, shape.head_width / 2].map(|it| graph.weight(F32, &[it]));
        let layer = |index: usize| {
            let (most, some) = (types[0], types[index % 2]);
            let matrices = [
                (most, width, queries),
                (most, width, kv),
                (some, width, kv),
                (most, queries, width),
                (most, width, hidden),
                (most, width, hidden),
                (some, hidden, width),
            ];
            Layer {
                norms: [(); 2].map(|()| graph.weight(F32, &[width])),
                head_norms: (shape.has_head_norms)
                    .then(|| [(); 2].map(|()| graph.weight(F32, &[shape.head_width]))),
                linears: matrices.map(|(r#type, columns, rows)| {
                    let bias = shape.has_biases.then(|| graph.weight(F32, &[rows]));
                    (graph.weight(r#type, &[columns, rows]), bias)
                }),
                cache: [0, 1].map(|which| {
                    let table = graph.leaf(F16, &[kv, shape.cells * shape.streams]);
                    let offset = (2 * index as u64 + which) * graph[table].nb[2];
                    graph[table].address = Address {
                        buffer: CACHE,
                        offset,
                    };
                    table
                }),
            }
        };
        let layers = Vec::from_iter((0..shape.layers).map(layer));
        Self {
            shape,
            leaves: graph,
            cache: layers.iter().flat_map(|it| it.cache).collect(),
            embeddings,
            divisors,
            layers,
            norm,
            head,
        }
    }

    /// The size of the file. Each leaf has an offset of its own there, though the cache's are unused.
    pub fn file_bytes(&self) -> u64 {
        self.leaves
            .tensors
            .iter()
            .map(|it| it.nb[2].next_multiple_of(64))
            .sum()
    }

    pub fn cache_bytes(&self) -> u64 {
        self.cache.iter().map(|&it| self.leaves[it].nb[2]).sum()
    }

    pub fn graph(&self, pass: Pass) -> PassGraph {
        let (mut graph, tokens) = (self.leaves.clone(), pass.sequences * pass.per_sequence);
        let mut it = PassGraph {
            words: graph.leaf(I32, &[tokens]),
            positions: graph.leaf(I32, &[tokens]),
            rows: graph.leaf(I64, &[tokens]),
            mask: graph.leaf(F16, &[pass.keys, pass.per_sequence, 1, pass.sequences]),
            cells: (pass.stream.is_none()).then(|| graph.leaf(I32, &[pass.keys, pass.sequences])),
            picks: graph.leaf(I32, &[pass.outputs]),
            normed: 0,
            logits: 0,
            graph,
        };
        let mut residual = it.gather(self.embeddings, it.words);
        for (index, layer) in self.layers.iter().enumerate() {
            let [.., out, gate, up, down] = layer.linears;
            let attended = self.attend(&mut it, layer, residual, pass);
            let mut out = it.linear(out, attended);
            if index + 1 == self.layers.len() {
                [out, residual] = [out, residual].map(|rows| it.gather(rows, it.picks));
            }
            residual = it.like(Op::Add, &[out, residual]);
            let input = it.norm(residual, layer.norms[1]);
            let both = [gate, up].map(|linear| it.linear(linear, input));
            let hidden = it.like(Op::Glu, &both);
            it.graph.params(&[2]);
            let down = it.linear(down, hidden);
            residual = it.like(Op::Add, &[down, residual]);
        }
        it.normed = it.norm(residual, self.norm);
        it.logits = it.linear((self.head, None), it.normed);
        for output in [it.normed, it.logits] {
            it.graph[output].flags |= FLAG_OUTPUT;
        }
        it.graph.count_uses();
        it
    }

    fn attend(&self, it: &mut PassGraph, layer: &Layer, residual: u16, pass: Pass) -> u16 {
        let Shape {
            heads,
            kv_heads,
            head_width,
            cells,
            ..
        } = self.shape;
        let tokens = pass.sequences * pass.per_sequence;
        let input = it.norm(residual, layer.norms[0]);
        let [queries, keys, values] = [0, 1, 2].map(|index| {
            let flat = it.linear(layer.linears[index], input);
            if index == 2 {
                return flat;
            }
            let mut x = it
                .graph
                .reshape(flat, &[head_width, [heads, kv_heads][index], tokens]);
            if let Some(gains) = layer.head_norms {
                x = it.norm(x, gains[index]);
            }
            self.rope(it, x)
        });
        let row = 2 * head_width * kv_heads;
        let [keys, values] =
            [(keys, layer.cache[0]), (values, layer.cache[1])].map(|(new, table)| {
                let new = it.graph.reshape(new, &[head_width * kv_heads, tokens]);
                it.graph
                    .in_place(Op::SetRows, &[new, it.rows, table], table);
                let view = it.graph.in_place(Op::Permute, &[table], table);
                let (count, streams) = pass
                    .stream
                    .map_or((cells, 1), |_| (pass.keys, pass.sequences));
                it.graph[view].ne = [head_width, count, kv_heads, streams];
                it.graph[view].nb = [2, row, 2 * head_width, row * cells];
                it.graph[view].address.offset += pass.stream.unwrap_or(0) * row * cells;
                view
            });
        let view = it.graph.in_place(Op::Permute, &[queries], queries);
        let token = 4 * head_width * heads;
        it.graph[view].ne = [head_width, pass.per_sequence, heads, pass.sequences];
        it.graph[view].nb = [4, token, 4 * head_width, token * pass.per_sequence];
        let shape = [head_width, heads, pass.per_sequence, pass.sequences];
        let result = it.graph.node(
            Op::FlashAttnExt,
            &[view, keys, values, it.mask],
            F32,
            &shape,
        );
        it.graph
            .params(&[bits((head_width as f32).sqrt().recip()), 0, 0, 10]);
        if let Some(cells) = it.cells {
            it.graph[result].src[5] = cells;
        }
        it.graph.reshape(result, &[head_width * heads, tokens])
    }

    fn rope(&self, it: &mut PassGraph, x: u16) -> u16 {
        let is_scaled = self.shape.has_scaled_rope;
        let operands = [x, it.positions, self.divisors];
        let result = it.like(Op::Rope, &operands[..2 + usize::from(is_scaled)]);
        let (mode, stretch, extrapolation) = if is_scaled {
            (2, 0.25, 1.0)
        } else {
            (0, 1.0, 0.0)
        };
        let integers = [0, self.shape.head_width.try_into().unwrap(), mode, 0, 4096];
        let floats = [10_000.0, stretch, extrapolation, 1.0, 32.0, 1.0].map(bits);
        it.graph.params(&[&integers[..], &floats].concat());
        result
    }
}

impl PassGraph {
    /// A node in the shape of its first operand.
    fn like(&mut self, op: Op, operands: &[u16]) -> u16 {
        let shape = self.graph[operands[0]].ne;
        self.graph.node(op, operands, F32, &shape)
    }

    fn gather(&mut self, table: u16, indices: u16) -> u16 {
        let shape = [table, indices].map(|it| self.graph[it].ne[0]);
        self.graph.node(Op::GetRows, &[table, indices], F32, &shape)
    }

    fn norm(&mut self, x: u16, gains: u16) -> u16 {
        let normed = self.like(Op::RmsNorm, &[x]);
        self.graph.params(&[bits(1e-5)]);
        self.like(Op::Mul, &[normed, gains])
    }

    fn linear(&mut self, (weights, bias): (u16, Option<u16>), x: u16) -> u16 {
        let shape = [weights, x].map(|it| self.graph[it].ne[1]);
        let product = self.graph.node(Op::MulMat, &[weights, x], F32, &shape);
        bias.map_or(product, |bias| self.like(Op::Add, &[product, bias]))
    }
}

fn bits(x: f32) -> i32 {
    x.to_bits().cast_signed()
}
