//! A model's parts as the kernels' arguments.

use lower::model::{Linear, Norm, Weight};

use super::Program;
use super::scratch::Allocator;
use crate::arguments::{Address, BLOCK_COLUMNS, Batch, Matrix, Prepare, Product, Rope, narrow};

impl Program<'_> {
    /// The first kernel's arguments. It takes the places of its results from `scratch`.
    pub(super) fn prepare(&self, scratch: &mut Allocator) -> Prepare {
        let (model, heads, tokens) = (self.model, &self.model.heads, u64::from(self.shape.tokens));
        Prepare {
            batch: Batch {
                tokens: self.tables,
                rotations: scratch.take(4 * heads.width * tokens),
                count: self.shape.tokens,
                ranges: self.shape.ranges,
                heads: narrow(heads.count),
                kv_heads: narrow(heads.kv_count),
                head_width: narrow(heads.width),
                is_interleaved: heads.rotation.is_interleaved.into(),
            },
            embeddings: self.matrix(model.embeddings),
            rope: Rope::new(heads, self.files),
            embedded: scratch.take(4 * model.width() * tokens),
            width: model.width(),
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
                bias: self.files.address(linear.bias),
                first_output: outputs,
                ..self.matrix(linear.weights)
            };
            outputs += matrix.rows;
        }
        Product {
            input,
            gains: self.files.address(norm.map(|it| it.gains)),
            epsilon: norm.map_or(0.0, |it| it.epsilon),
            tokens,
            columns: narrow(linears[0].weights.columns),
            outputs,
            strips: outputs.div_ceil(16),
            matrices,
            ..Product::default()
        }
    }

    fn matrix(&self, weights: Weight) -> Matrix {
        let (r#type, Weight { columns, rows, .. }) = (weights.layout().r#type, weights);
        let bytes = |columns: u64| columns / r#type.block_elements() * r#type.block_bytes();
        Matrix {
            data: self.files.address(weights),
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
