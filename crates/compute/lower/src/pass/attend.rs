//! One piece's part of a layer: its keys and values go into its own cache, and its queries attend to that.

use std::ops::Range;

use check::View;
use ggml_sys::Type::{F16, F32, I32};

use super::Builder;
use super::scratch::{Tensors, by_head, dense};
use crate::model::Layer;
use crate::{Attention, Kernel, Output, Piece, Pipeline, Rope, RowOp, Rows};

/// Minus infinity, as F16.
const HIDDEN: u16 = 0xfc00;

/// A piece, with the inputs that all layers use.
pub struct Inputs<'a> {
    piece: &'a Piece<'a>,
    /// Its tokens' numbers in the pass.
    tokens: Range<u64>,
    positions: View,
    rows: View,
    /// `None` if its keys are consecutive rows.
    cells: Option<View>,
    /// `None` if all its tokens attend to all its keys.
    mask: Option<View>,
}

impl<'a> Inputs<'a> {
    pub fn new(piece: &'a Piece, first: u64, tensors: &mut Tensors) -> Self {
        let (tokens, keys) = (piece.tokens, piece.keys());
        let count = tokens.len() as u64;
        let is_listed = piece.first_run().len() < keys as usize;
        let is_masked = tokens.iter().any(|it| it.keys < keys);
        let mask = || {
            let mut mask = vec![HIDDEN; tokens.len() * keys as usize];
            for (row, token) in mask.chunks_mut(keys as usize).zip(tokens) {
                row[..token.keys as usize].fill(0);
            }
            mask
        };
        Self {
            piece,
            tokens: first..first + count,
            positions: tensors.input(I32, 1, &Vec::from_iter(tokens.iter().map(|it| it.position))),
            rows: tensors.input(I32, 1, &Vec::from_iter(tokens.iter().map(|it| it.row))),
            cells: is_listed.then(|| tensors.input(I32, 1, &Vec::from_iter(piece.rows(0)))),
            mask: is_masked.then(|| tensors.input(F16, count, &mask())),
        }
    }

    /// The offset of a layer's keys, or with `index` 1 its values, from that row on.
    fn offset(&self, layer: u64, index: u64, row: u32, kv_width: u64) -> u64 {
        let cache = self.piece.cache;
        cache.offset + (2 * layer + index) * cache.pitch + 2 * kv_width * u64::from(row)
    }
}

impl Builder<'_> {
    /// Norms and rotates the piece's queries in place, and stores its keys and values.
    pub(super) fn store(&mut self, number: u64, layer: &Layer, inputs: &Inputs, qkv: &[View; 3]) {
        let (heads, piece) = (self.model.heads, inputs.piece);
        let (first, count) = (inputs.tokens.start, piece.tokens.len() as u64);
        for (index, whole) in qkv.iter().enumerate() {
            let shape = [heads.width, whole.layout.ne[0] / heads.width, count, 1];
            let input = self.tensors.within(whole, first, dense(F32, shape));
            let mut ops = Vec::new();
            if index < 2 {
                ops.extend(layer.head_norms.iter().flat_map(|it| self.norm(&it[index])));
                ops.push(RowOp::Rope(Rope {
                    positions: inputs.positions,
                    divisors: heads.divisors.map(|it| self.weight(&it)),
                    start: 0,
                    rotation: heads.rotation,
                }));
            }
            let output = match (index as u64).checked_sub(1) {
                None => Output::Tensor(input),
                Some(index) => {
                    let offset = inputs.offset(number, index, 0, heads.kv_width());
                    let layout = dense(F16, [heads.kv_width(), piece.cache.rows.into(), 1, 1]);
                    Output::Cache {
                        table: self.tensors.in_cache(&piece.buffer, offset, layout),
                        cells: inputs.rows,
                    }
                }
            };
            let pipeline = Pipeline { input, ops };
            self.push(Kernel::Rows(Rows { pipeline, output }), 0, 0);
        }
    }

    pub(super) fn attend(
        &mut self,
        number: u64,
        layer: &Layer,
        inputs: &Inputs,
        [queries, result]: [&View; 2],
    ) {
        let (heads, piece) = (self.model.heads, inputs.piece);
        let (first, count) = (inputs.tokens.start, piece.tokens.len() as u64);
        let rows = (inputs.cells).map_or(piece.first_run(), |_| 0..piece.cache.rows);
        let [keys, values] = [0, 1].map(|index| {
            let offset = inputs.offset(number, index, rows.start, heads.kv_width());
            let layout = by_head(F16, [heads.width, rows.len() as u64, heads.kv_count]);
            self.tensors.in_cache(&piece.buffer, offset, layout)
        });
        let attention = Attention {
            queries: (self.tensors).within(
                queries,
                first,
                by_head(F32, [heads.width, count, heads.count]),
            ),
            keys,
            values,
            cells: inputs.cells,
            mask: inputs.mask,
            sinks: None,
            result: (self.tensors).within(
                result,
                first,
                dense(F32, [heads.width, heads.count, count, 1]),
            ),
            scale: layer.scale,
            cap: 0.0,
            max_bias: 0.0,
        };
        let products = 2 * count * heads.query_width() * u64::from(piece.keys());
        self.push(
            Kernel::Attention(attention),
            piece.layer_bytes(self.model),
            products,
        );
    }
}
