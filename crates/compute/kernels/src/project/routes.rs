//! Routes: which rows of the input are multiplied by which matrix, and where the results go.

use std::ops::Range;

use crate::BadIndex;
use crate::memory::Tensor;

/// A route for each row of a result.
#[derive(Debug, Default)]
pub struct Routes {
    /// For each route, the number of its row of the input.
    pub inputs: Vec<usize>,
    /// For each route, its matrix and the number of its row of the result. Sorted in that order.
    pub results: Vec<(Option<usize>, usize)>,
    pub slabs: Vec<Slab>,
}

/// Some routes through one matrix.
#[derive(Clone, Debug)]
pub struct Slab {
    /// Without a matrix, the product is zero.
    pub matrix: Option<usize>,
    pub routes: Range<usize>,
}

impl Routes {
    /// Sends each row through the only matrix. A slab has at most `slab` routes.
    pub fn in_order(&mut self, rows: usize, slab: usize) {
        self.results.clear();
        self.results.extend((0..rows).map(|row| (Some(0), row)));
        self.finish(slab, |row| row);
    }

    /// Routes by `experts`, a row for each token. A token's slots share its `copies` input rows.
    pub fn by_expert(
        &mut self,
        experts: &Tensor,
        limit: usize,
        copies: usize,
        slab: usize,
    ) -> Result<(), BadIndex> {
        let [slots, tokens, ..] = experts.ne;
        self.results.clear();
        for token in 0..tokens {
            for slot in 0..slots {
                let matrix = experts.index([token, 0, 0], slot, limit, -1..0)?;
                self.results.push((matrix, token * slots + slot));
            }
        }
        self.results.sort_unstable();
        self.finish(slab, |row| row / slots * copies + row % slots % copies);
        Ok(())
    }

    fn finish(&mut self, slab: usize, input: impl Fn(usize) -> usize) {
        self.inputs.clear();
        self.inputs
            .extend(self.results.iter().map(|&(_, row)| input(row)));
        self.slabs.clear();
        let mut start = 0;
        for routes in self
            .results
            .chunk_by(|a, b| a.0 == b.0)
            .flat_map(|it| it.chunks(slab))
        {
            self.slabs.push(Slab {
                matrix: routes[0].0,
                routes: start..start + routes.len(),
            });
            start += routes.len();
        }
    }
}
