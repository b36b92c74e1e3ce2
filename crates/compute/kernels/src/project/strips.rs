//! Multiplies strips of weights by slabs of input, and finishes their results.

use std::ops::Range;

use check::View;
use lower::{Product, Projection};

use super::routes::{Routes, Slab};
use crate::formats::StripPair;
use crate::inputs::Form;
use crate::memory::{Bindings, Tensor};
use crate::simd::{Isa, LANES, Lanes, Simd, Vectorized, padded, unpad};
use crate::{Format, math};

#[derive(Debug, Default)]
pub struct Scratch {
    /// Buffers in which to pack strips of weights that have no packed copy.
    strips: [Vec<u32>; 2],
    /// A sum for each strip of a pair and each route of a slab.
    sums: [Vec<Lanes>; 2],
    gates: [Vec<Lanes>; 2],
    /// For each route of a slab, the offsets of its rows of the result and of the addend.
    offsets: Vec<[usize; 2]>,
}

/// A step's work, as a list of items: for each slab, for each product, each pair of strips. A pair
/// has a strip from each half of a matrix.
pub struct WorkItems<'a> {
    isa: Isa,
    memory: &'a Bindings,
    products: &'a [Product],
    inputs: [&'a [u8]; Form::ALL.len()],
    routes: &'a Routes,
    per_slab: usize,
}

impl<'a> WorkItems<'a> {
    pub fn new(
        isa: Isa,
        memory: &'a Bindings,
        step: &'a Projection,
        inputs: [&'a [u8]; Form::ALL.len()],
        routes: &'a Routes,
    ) -> Self {
        let products = &step.products[..];
        let per_slab = products
            .iter()
            .map(|it| pairs(&memory.tensor(&it.weights)))
            .sum();
        Self {
            isa,
            memory,
            products,
            inputs,
            routes,
            per_slab,
        }
    }

    pub fn count(&self) -> usize {
        self.routes.slabs.len() * self.per_slab
    }

    pub fn run(&self, items: Range<usize>, scratch: &mut Scratch) {
        let slabs = items.start / self.per_slab..items.end.div_ceil(self.per_slab);
        let mut first = slabs.start * self.per_slab;
        for slab in &self.routes.slabs[slabs] {
            for product in self.products {
                let count = pairs(&self.memory.tensor(&product.weights));
                let pairs =
                    items.start.saturating_sub(first)..items.end.saturating_sub(first).min(count);
                if !pairs.is_empty() {
                    self.isa.run(PairRun {
                        all: self,
                        product,
                        slab,
                        pairs,
                        scratch,
                    });
                }
                first += count;
            }
        }
    }

    fn matrix(&self, weights: &View) -> Matrix<'a> {
        let tensor = self.memory.tensor(weights);
        let format = Format::of(tensor.r#type).expect("the step is supported");
        Matrix {
            tensor,
            format,
            row_bytes: tensor.bytes_for(tensor.ne[0]),
        }
    }

    #[inline(always)]
    fn multiply(
        &self,
        matrix: &Matrix,
        slab: &Slab,
        strips: [usize; 2],
        [first, second]: &mut [Vec<u32>; 2],
        sums: &mut [Vec<Lanes>; 2],
    ) {
        let Some(plane) = slab.matrix else {
            return sums.iter_mut().flatten().for_each(|it| it.0 = [0.0; LANES]);
        };
        let pair = StripPair {
            strips: [
                matrix.strip(plane, strips[0], first),
                matrix.strip(plane, strips[1], second),
            ],
            inputs: self.inputs[matrix.format.input as usize],
            rows: &self.routes.inputs[slab.routes.clone()],
            sums: sums.each_mut().map(Vec::as_mut_slice),
        };
        matrix.format.multiply(self.isa, pair);
    }
}

fn strips(weights: &Tensor) -> usize {
    weights.ne[1].div_ceil(LANES)
}

fn pairs(weights: &Tensor) -> usize {
    strips(weights).div_ceil(2)
}

struct Matrix<'a> {
    tensor: Tensor<'a>,
    format: Format,
    row_bytes: usize,
}

impl Matrix<'_> {
    fn strip<'a>(&'a self, plane: usize, strip: usize, buffer: &'a mut Vec<u32>) -> &'a [u8] {
        let Self {
            tensor,
            format,
            row_bytes,
        } = self;
        if let Some(packed) = tensor.packed {
            let bytes = LANES * row_bytes;
            return &packed[(plane * strips(tensor) + strip) * bytes..][..bytes];
        }
        let rows = (strip * LANES..tensor.ne[1]).take(LANES);
        format.pack(
            rows.map(|row| tensor.bytes.get(tensor.offset([row, plane, 0]), *row_bytes)),
            buffer,
        )
    }
}

/// Some pairs of one product, with one slab.
struct PairRun<'a> {
    all: &'a WorkItems<'a>,
    product: &'a Product,
    slab: &'a Slab,
    pairs: Range<usize>,
    scratch: &'a mut Scratch,
}

impl Vectorized for PairRun<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self {
            all,
            product,
            slab,
            pairs: items,
            ..
        } = self;
        let Scratch {
            strips: buffers,
            sums,
            gates,
            offsets,
        } = self.scratch;
        let weights = all.matrix(&product.weights);
        let gate = product.gate.as_ref().map(|view| all.matrix(view));
        let result = all.memory.tensor(&product.result);
        let addend = product.addend.as_ref().map(|view| all.memory.tensor(view));
        offsets.clear();
        for &(_, number) in &all.routes.results[slab.routes.clone()] {
            let row = result.row(number);
            offsets.push([
                result.offset(row),
                addend.map_or(0, |it| it.repeated_offset(row)),
            ]);
        }
        for sums in sums.iter_mut().chain(&mut *gates) {
            sums.resize(offsets.len(), Lanes::default());
        }

        let (half, last) = (pairs(&weights.tensor), strips(&weights.tensor) - 1);
        for first in items {
            // A leftover strip is paired with itself, and is stored once.
            let is_alone = first + half > last;
            let pair = [first, if is_alone { first } else { first + half }];
            all.multiply(&weights, slab, pair, buffers, sums);
            if let Some(gate) = &gate {
                all.multiply(gate, slab, pair, buffers, gates);
                for (sum, gate) in sums.iter_mut().flatten().zip(gates.iter().flatten()) {
                    sum.0 = s.store(math::gated(s, s.load(&gate.0), s.load(&sum.0)));
                }
            }
            for (&strip, sums) in pair[usize::from(is_alone)..].iter().zip(&*sums) {
                store(s, &result, addend.as_ref(), strip, sums, offsets);
            }
        }
    }
}

/// Writes one strip's part of each route's row of the result.
#[inline(always)]
fn store<S: Simd>(
    s: S,
    result: &Tensor,
    addend: Option<&Tensor>,
    strip: usize,
    sums: &[Lanes],
    offsets: &[[usize; 2]],
) {
    let skipped = strip * size_of::<Lanes>();
    let count = (result.ne[0] - strip * LANES).min(LANES);
    for (sum, [to, from]) in sums.iter().zip(offsets) {
        let mut sum = s.load(&sum.0);
        if let Some(addend) = addend {
            let values = padded(addend.bytes.get(from + skipped, count), 0.0);
            sum = s.add(sum, s.load(&values));
        }
        // SAFETY: a result is writable and its elements share no bytes. Only this item writes these
        // elements, and as the step is sound, no other item reads them.
        unpad(s.store(sum), unsafe {
            result.bytes.get_mut(to + skipped, count)
        });
    }
}
