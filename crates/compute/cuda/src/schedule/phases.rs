//! A decoder's parts as the kernels' arguments.

use check::View;
use lower::decoder::{Linear, Norm};

use super::scratch::Allocator;
use crate::Program;
use crate::arguments::{
    Address, BLOCK_COLUMNS, Batch, Matrix, Prepare, Product, Rope, TOKEN_BYTES, count_ranges,
    narrow,
};

impl Program {
    /// The first kernel's arguments. It takes the places of its tables from `scratch`.
    pub(super) fn prepare(&self, scratch: &mut Allocator) -> Prepare {
        let (decoder, batch) = (&self.decoder, &self.decoder.batch);
        let (tokens, rope) = (batch.tokens(), &batch.rope);
        let picks = decoder.outputs.as_ref().map(|it| &it.picks);
        Prepare {
            batch: Batch {
                tokens: scratch.take(TOKEN_BYTES * tokens),
                rotations: scratch.take(4 * batch.head_width * tokens),
                rows: scratch.take(4 * batch.keys() * batch.sequences),
                mask: self.address(&batch.mask),
                count: narrow(tokens),
                per_sequence: narrow(batch.per_sequence),
                keys: narrow(batch.keys()),
                ranges: count_ranges(narrow(batch.keys())),
                heads: narrow(batch.heads),
                kv_heads: narrow(batch.kv_heads),
                head_width: narrow(batch.head_width),
                is_interleaved: rope.is_interleaved.into(),
            },
            embeddings: self.matrix(&decoder.embeddings),
            rope: Rope::new(rope, &self.addresses),
            words: self.address(&decoder.words),
            positions: self.address(&rope.positions),
            rows: self.address(&batch.rows),
            cells: self.address(&batch.cells),
            picks: self.address(picks),
            picks_copy: scratch.take(4 * tokens),
            embedded: scratch.take(4 * decoder.width() * tokens),
            width: narrow(decoder.width()),
            pick_count: picks.map_or(0, |it| narrow(it.layout.elements())),
            first_row: narrow(batch.first_row),
            sequence_rows: narrow(batch.sequence_rows),
        }
    }

    /// The product of `input` with up to three matrices, whose results lie side by side. It has no
    /// output yet. Each matrix but the last has a multiple of 64 rows.
    pub(super) fn product(
        &self,
        linears: &[Linear],
        norm: Option<&Norm>,
        input: Address,
        tokens: u32,
    ) -> Product {
        let absent = Matrix {
            first_output: u32::MAX,
            ..Matrix::default()
        };
        let (mut matrices, mut outputs) = ([absent; 3], 0);
        for (matrix, linear) in matrices.iter_mut().zip(linears) {
            *matrix = Matrix {
                bias: self.address(&linear.bias),
                first_output: outputs,
                ..self.matrix(&linear.weights)
            };
            outputs += matrix.rows;
        }
        Product {
            input,
            gains: self.address(norm.map(|it| &it.gains)),
            epsilon: norm.map_or(0.0, |it| it.epsilon),
            tokens,
            columns: narrow(linears[0].columns()),
            outputs,
            strips: outputs.div_ceil(16),
            matrices,
            ..Product::default()
        }
    }

    fn matrix(&self, weights: &View) -> Matrix {
        let (r#type, [columns, rows, ..]) = (weights.layout.r#type, weights.layout.ne);
        let bytes = |columns: u64| columns / r#type.block_elements() * r#type.block_bytes();
        Matrix {
            data: self.address(weights),
            r#type: r#type as u32,
            rows: narrow(rows),
            row_bytes: bytes(columns),
            block_bytes: narrow(bytes(BLOCK_COLUMNS.into())),
            ..Matrix::default()
        }
    }
}

impl Product {
    /// This product of a gate and an up matrix, with their SwiGLU as its result.
    pub(super) fn gated(mut self) -> Self {
        self.matrices[1].first_output = 0;
        self.outputs = self.matrices[0].rows;
        self.strips = self.outputs.div_ceil(8);
        self.is_gated = 1;
        self
    }
}
