//! A tensor's type, shape and strides.

use ggml_sys::{MAX_DIMS, Type};

use crate::Rule;

const MAX_DIMENSION: u64 = i32::MAX as u64;
const MAX_BYTES: u64 = 1 << 40;

/// A layout whose sizes can be multiplied and added without overflow.
///
/// Its elements may share bytes: real graphs broadcast by a zero stride, and slide windows by a
/// short stride. That is safe to read, since [`Self::span`] covers every element, and each op's
/// rule asks for whatever strides its kernel assumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Layout {
    pub r#type: Type,
    pub ne: [u64; MAX_DIMS],
    pub nb: [u64; MAX_DIMS],
}

impl Layout {
    pub fn check(raw_type: u32, ne: [u64; MAX_DIMS], nb: [u64; MAX_DIMS]) -> Result<Self, Rule> {
        let r#type = Type::from_raw(raw_type).ok_or(Rule::Type(raw_type))?;
        let elements = ne
            .iter()
            .try_fold(1u64, |product, &n| product.checked_mul(n.max(1)));
        if ne.iter().any(|&n| n > MAX_DIMENSION)
            || elements.is_none_or(|n| n > MAX_BYTES)
            || !ne[0].is_multiple_of(r#type.block_elements())
        {
            return Err(Rule::Shape(ne));
        }
        let layout = Self { r#type, ne, nb };
        let fits = |(n, stride): (u64, u64)| {
            n.max(1)
                .checked_mul(stride)
                .is_some_and(|bytes| bytes <= MAX_BYTES)
                && stride.is_multiple_of(layout.alignment())
        };
        // With gaps between blocks, `ggml_nbytes` would differ from the span.
        let whole_rows = !r#type.is_quantized() || layout.has_unit_stride();
        if !whole_rows || !layout.blocks().into_iter().zip(nb).all(fits) {
            return Err(Rule::Strides { ne, nb });
        }
        Ok(layout)
    }

    /// A layout without gaps. `None` if it is empty, or if it would be refused.
    pub fn dense(raw_type: u32, ne: [u64; MAX_DIMS]) -> Option<Self> {
        let r#type = Type::from_raw(raw_type)?;
        let row = (ne[0] / r#type.block_elements()).checked_mul(r#type.block_bytes())?;
        let matrix = row.checked_mul(ne[1])?;
        let nb = [
            r#type.block_bytes(),
            row,
            matrix,
            matrix.checked_mul(ne[2])?,
        ];
        Self::check(raw_type, ne, nb)
            .ok()
            .filter(|it| !it.is_empty())
    }

    /// The shape, with rows counted in blocks.
    fn blocks(&self) -> [u64; MAX_DIMS] {
        let [row, rows, planes, cubes] = self.ne;
        [row / self.r#type.block_elements(), rows, planes, cubes]
    }

    pub fn is_empty(&self) -> bool {
        self.ne.contains(&0)
    }

    /// The number of bytes from the first element to the end of the last.
    pub fn span(&self) -> u64 {
        if self.is_empty() {
            return 0;
        }
        let last: u64 = self
            .blocks()
            .into_iter()
            .zip(self.nb)
            .map(|(n, stride)| (n - 1) * stride)
            .sum();
        last + self.r#type.block_bytes()
    }

    pub fn elements(&self) -> u64 {
        self.ne.iter().product()
    }

    pub fn rows(&self) -> u64 {
        self.ne[1..].iter().product()
    }

    /// The alignment of the address and the strides: the size of a block's widest field.
    pub(crate) fn alignment(&self) -> u64 {
        match self.r#type {
            Type::MXFP4 | Type::NVFP4 => 1,
            Type::Q8_K => 4,
            other if other.is_quantized() => 2,
            other => other.block_bytes(),
        }
    }

    /// Whether `nb[0]` is one block, even if a row has no second block.
    pub(crate) fn has_unit_stride(&self) -> bool {
        self.nb[0] == self.r#type.block_bytes()
    }

    /// Whether each row is one run of bytes.
    pub fn has_packed_rows(&self) -> bool {
        self.is_contiguous_in(1)
    }

    /// Whether each plane is one run of bytes.
    pub(crate) fn has_packed_planes(&self) -> bool {
        self.is_contiguous_in(2)
    }

    /// Exactly `ggml_is_contiguous`, by which kernels choose their paths. It says nothing of the
    /// stride of a dimension of 1.
    pub fn is_contiguous(&self) -> bool {
        self.is_contiguous_in(MAX_DIMS)
    }

    fn is_contiguous_in(&self, dimensions: usize) -> bool {
        let (blocks, dense) = (self.blocks(), self.dense_strides());
        (0..dimensions).all(|d| blocks[d] == 1 || self.nb[d] == dense[d])
    }

    /// Whether all strides equal a new tensor's.
    pub(crate) fn is_dense(&self) -> bool {
        self.nb == self.dense_strides()
    }

    fn dense_strides(&self) -> [u64; MAX_DIMS] {
        let [blocks, rows, planes, _] = self.blocks();
        let block = self.r#type.block_bytes();
        let row = block * blocks;
        [block, row, row * rows, row * rows * planes]
    }

    /// Whether the stride of `dimension` also steps through all the dimensions above it.
    pub(crate) fn is_even_from(&self, dimension: usize) -> bool {
        let mut stride = self.nb[dimension];
        (dimension + 1..MAX_DIMS).all(|d| {
            stride = stride.saturating_mul(self.ne[d - 1]);
            self.ne[d] == 1 || self.nb[d] == stride
        })
    }

    /// Whether no two elements share a byte, because each stride steps over all shorter ones.
    pub(crate) fn is_disjoint(&self) -> bool {
        let blocks = self.blocks();
        let mut order = [0, 1, 2, 3];
        order.sort_unstable_by_key(|&d| self.nb[d]);
        let mut reach = self.r#type.block_bytes();
        order.into_iter().filter(|&d| blocks[d] > 1).all(|d| {
            let clear = self.nb[d] >= reach;
            reach += (blocks[d] - 1) * self.nb[d];
            clear
        })
    }
}
