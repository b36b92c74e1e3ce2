//! The launches for more tokens than the decode kernel takes.

use lower::Model;

use super::Builder;
use super::scratch::Allocator;
use super::tiles::{self, Tile};
use crate::arguments::{
    Address, Attention, BLOCK_COLUMNS, MAX_DECODE_TOKENS, Product, PromptAttention, PromptProduct,
    SPAN,
};
use crate::module::Kernel;
use crate::tables::Shape;

/// The places of the inputs that the prompt's kernels take as F16.
#[derive(Debug, Default)]
pub struct PromptBuffers {
    halves: Address,
    scales: Address,
    norms: Address,
    queries: Address,
    pitch: u64,
}

impl PromptBuffers {
    pub fn new(model: &Model, shape: Shape, scratch: &mut Allocator) -> Self {
        if shape.tokens <= MAX_DECODE_TOKENS {
            return Self::default();
        }
        let tokens = u64::from(shape.tokens);
        let columns = model
            .linears()
            .map(|it| it.weights.columns)
            .max()
            .unwrap_or(0);
        let blocks = columns.div_ceil(BLOCK_COLUMNS.into());
        let pitch = tokens.next_multiple_of(tiles::MAX_TOKENS);
        Self {
            halves: scratch.take(2 * u64::from(BLOCK_COLUMNS) * blocks * pitch),
            scales: scratch.take(4 * blocks * pitch),
            norms: scratch.take(4 * pitch),
            queries: scratch.take(2 * model.heads.query_width() * tokens),
            pitch,
        }
    }
}

impl Product {
    /// The shared memory of a kernel that reads one token's input: a float for each block.
    pub(super) fn row_shared_bytes(&self) -> u32 {
        4 * self.columns.div_ceil(BLOCK_COLUMNS)
    }
}

impl Builder<'_> {
    pub(super) fn launch_product(&mut self, product: Product) {
        let arguments = PromptProduct {
            product,
            halves: self.prompt.halves,
            scales: self.prompt.scales,
            norms: self.prompt.norms,
            pitch: self.prompt.pitch,
        };
        let tile = Tile::best(&product, self.image.is_hopper, self.context.multiprocessors);
        let rows = [product.tokens, 1];
        self.launch(
            Kernel::StageInput,
            rows,
            product.row_shared_bytes(),
            &arguments,
        );
        self.launch(
            tile.kernel,
            tile.grid(&product),
            tile.shared_bytes(),
            &arguments,
        );
    }

    pub(super) fn launch_attention(&mut self, attention: Attention) {
        let (batch, shape) = (self.batch, self.program.shape);
        let arguments = PromptAttention {
            batch,
            attention,
            groups: self.program.tables + shape.groups_at(),
            queries: self.prompt.queries,
        };
        // Two heads for each of a block's eight warps.
        let head_groups = (batch.heads + 2 * batch.kv_heads).div_ceil(16);
        self.launch(
            Kernel::StoreHeads,
            [batch.count, head_groups],
            0,
            &arguments,
        );

        let kernel = match batch.head_width {
            64 => Kernel::Attend64,
            _ => Kernel::Attend128,
        };
        // Two spans of keys and of values, in padded rows.
        let shared_bytes = 4 * SPAN * (2 * batch.head_width + 16);
        self.launch(
            kernel,
            [batch.heads, shape.groups],
            shared_bytes,
            &arguments,
        );
    }
}
