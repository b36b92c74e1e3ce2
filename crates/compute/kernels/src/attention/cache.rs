//! Reads a block of keys or values from the KV cache, as floats.

use ggml_sys::Type;

use super::blocks::Block;
use crate::memory::Tensor;
use crate::simd::{LANES, Lanes, Simd, padded};

const CACHE_LINE: usize = 64;

/// One head of a block's keys or values.
pub trait KvHead {
    /// Loads `N` vectors of one key, from vector `first` on.
    fn load<S: Simd, const N: usize>(&self, s: S, first: usize, key: usize) -> [S::Floats; N];
}

/// A decoded head: for each 16 columns, a vector for each key. Columns past the last are zero.
pub type Decoded = [[Lanes; LANES]];

impl KvHead for Decoded {
    #[inline(always)]
    fn load<S: Simd, const N: usize>(&self, s: S, first: usize, key: usize) -> [S::Floats; N] {
        let mut vectors = [s.splat(0.0); N];
        for (vector, keys) in vectors.iter_mut().zip(&self[first..][..N]) {
            *vector = s.load(&keys[key].0);
        }
        vectors
    }
}

/// A block's cells in the keys or in the values.
pub struct BlockCells<'a> {
    cache: &'a Tensor<'a>,
    /// The cells' offsets in bytes, and the greatest offset.
    offsets: [usize; LANES],
    last: usize,
    /// The next block's offsets.
    next: [usize; LANES],
}

/// An F16 head with no partial vector, read in place.
pub struct F16Head<'a> {
    cells: &'a BlockCells<'a>,
    /// The halves from the head's start in cell 0 to its end in the block's last cell.
    span: &'a [u16],
    vectors: usize,
}

impl KvHead for F16Head<'_> {
    #[inline(always)]
    fn load<S: Simd, const N: usize>(&self, s: S, first: usize, key: usize) -> [S::Floats; N] {
        assert!(first + N <= self.vectors);
        let start = self
            .span
            .as_ptr()
            .cast::<[u16; LANES]>()
            .wrapping_add(first);
        let mut vectors = [s.splat(0.0); N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            let columns = start.wrapping_add(index);
            // Two vectors share a cache line.
            if index.is_multiple_of(2) {
                s.prefetch_far(columns.wrapping_byte_add(self.cells.next[key]).cast());
            }
            // SAFETY: `span` reaches a whole head past the greatest offset, and offsets are even.
            *vector = s.load_halves(unsafe { &*columns.byte_add(self.cells.offsets[key]) });
        }
        vectors
    }
}

impl F16Head<'_> {
    #[inline(always)]
    fn copy<S: Simd, const N: usize>(&self, s: S, first: usize, out: &mut Decoded) {
        for key in 0..LANES {
            for (out, vector) in out[first..][..N]
                .iter_mut()
                .zip(self.load::<S, N>(s, first, key))
            {
                out[key].0 = s.store(vector);
            }
        }
    }
}

impl<'a> BlockCells<'a> {
    #[inline(always)]
    pub fn new(cache: &'a Tensor<'a>, block: &Block) -> Self {
        // The cells are inside the tensor, so nothing wraps.
        let offsets = |cells: &[usize; LANES]| cells.map(|cell| cell.wrapping_mul(cache.nb[1]));
        let (offsets, next) = (offsets(block.cells), offsets(block.next));
        Self {
            cache,
            offsets,
            last: offsets.into_iter().fold(0, usize::max),
            next,
        }
    }

    /// The head that starts `start` bytes into each cell, if it can be read in place.
    #[inline(always)]
    pub fn halves(&self, start: usize) -> Option<F16Head<'_>> {
        let Tensor {
            r#type,
            ne: [width, ..],
            nb,
            bytes,
            ..
        } = *self.cache;
        (r#type == Type::F16 && width.is_multiple_of(LANES) && nb[1].is_multiple_of(2)).then(|| {
            F16Head {
                cells: self,
                span: bytes.get(start, self.last / 2 + width),
                vectors: width / LANES,
            }
        })
    }

    /// Decodes the head at `start`, whatever its type and width, for several queries to use.
    #[inline(always)]
    pub fn decode<S: Simd>(&self, s: S, start: usize, out: &mut Decoded) {
        if let Some(halves) = self.halves(start) {
            in_runs!(halves.vectors, |first, N| halves
                .copy::<S, N>(s, first, out));
            return;
        }
        let (cache, width) = (self.cache, self.cache.ne[0]);
        let bytes = cache.bytes_for(width);
        for key in 0..LANES {
            for line in (0..bytes).step_by(CACHE_LINE) {
                s.prefetch_far(cache.bytes.address(start + self.next[key] + line));
            }
            let offset = start + self.offsets[key];
            if cache.r#type == Type::F16 {
                for (out, halves) in out
                    .iter_mut()
                    .zip(cache.bytes.get(offset, width).chunks(LANES))
                {
                    out[key].0 = s.store(s.load_halves(&padded(halves, 0)));
                }
            } else {
                let blocks = cache.bytes.get::<Q8_0>(offset, width / 32);
                for (outs, block) in out.as_chunks_mut::<2>().0.iter_mut().zip(blocks) {
                    let scale = s.load_halves(&[block.scale; LANES]);
                    for (out, codes) in outs.iter_mut().zip(&block.codes) {
                        out[key].0 = s.store(s.mul(s.load_bytes(codes), scale));
                    }
                }
            }
        }
    }
}

#[derive(zerocopy::FromBytes, zerocopy::Immutable)]
#[repr(C)]
struct Q8_0 {
    scale: u16,
    codes: [[i8; LANES]; 2],
}
