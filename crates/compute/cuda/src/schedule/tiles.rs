//! The sizes of tile for a prompt's products, as `kernels/prompt/multiply.cuh` has them. All give the same bits.

use crate::arguments::Product;
use crate::module::Kernel;

/// The tokens of the largest tile.
pub const MAX_TOKENS: u64 = 128;

#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub kernel: Kernel,
    strips: u32,
    tokens: u32,
    stages: u32,
    /// The shared memory for the weights of one row.
    row_bytes: u32,
    /// The microseconds that an H100's multiprocessor takes for a tile of 4,096 columns.
    cost: u32,
}

#[rustfmt::skip]
const PORTABLE: &[Tile] = &[
    Tile { kernel: Kernel::Multiply32, strips: 4, tokens: 32, stages: 8, row_bytes: 544, cost: 17 },
    Tile { kernel: Kernel::Multiply64, strips: 8, tokens: 64, stages: 3, row_bytes: 544, cost: 29 },
];

#[rustfmt::skip]
const HOPPER: &[Tile] = &[
    Tile { kernel: Kernel::Multiply32, strips: 4, tokens: 32, stages: 8, row_bytes: 688, cost: 17 },
    Tile { kernel: Kernel::Multiply64, strips: 8, tokens: 64, stages: 8, row_bytes: 688, cost: 29 },
    Tile { kernel: Kernel::Multiply128, strips: 8, tokens: 128, stages: 8, row_bytes: 688, cost: 37 },
];

impl Tile {
    /// The tile with which the busiest multiprocessor ends soonest.
    pub fn best(product: &Product, is_hopper: bool, multiprocessors: u32) -> Self {
        let time = |tile: &&Self| {
            let [columns, rows] = tile.grid(product);
            u64::from((columns * rows).div_ceil(multiprocessors)) * u64::from(tile.cost)
        };
        let tiles = if is_hopper { HOPPER } else { PORTABLE };
        *tiles.iter().min_by_key(time).expect("there are tiles")
    }

    pub fn grid(&self, product: &Product) -> [u32; 2] {
        [
            product.tokens.div_ceil(self.tokens),
            product.strips.div_ceil(self.strips),
        ]
    }

    /// A stage has 128 bytes and a scale for each token, and two barriers.
    pub fn shared_bytes(&self) -> u32 {
        self.stages * (self.tokens * (128 + 4) + 16) + self.strips * 16 * self.row_bytes
    }
}
