//! Copies, in the host's memory, of a graph's buffers on the GPU.
//!
//! With them the CPU runs a graph that our GPU kernels cannot. No model that is given to them should
//! have one.

use check::{Extent, Graph};

use crate::Error;
use crate::buffers::Buffers;

/// The bytes that are copied at once.
const CHUNK: u64 = 8 << 20;

#[derive(Debug)]
pub struct Mirror {
    /// Under the same handles. They take memory only during a run.
    pub buffers: Buffers,
    /// All that the graph touches, and all that it writes.
    touched: Vec<Extent>,
    written: Vec<Extent>,
}

impl Mirror {
    /// `buffers` are empty copies of those that `graph` uses.
    pub fn new(graph: &Graph, buffers: Buffers) -> Self {
        let tensors = || graph.topology().tensors().iter().zip(graph.extents());
        Self {
            buffers,
            touched: merged(tensors().filter_map(|it| *it.1)),
            written: merged(
                tensors()
                    .filter(|it| it.0.computes())
                    .filter_map(|it| *it.1),
            ),
        }
    }

    /// Has `compute` run on the copies, and puts its results back.
    pub fn run(
        &mut self,
        originals: &mut Buffers,
        compute: impl FnOnce(&mut Buffers) -> Result<(), Error>,
    ) -> Result<(), Error> {
        copy(&self.touched, originals, &mut self.buffers)?;
        compute(&mut self.buffers)?;
        copy(&self.written, &mut self.buffers, originals)?;
        for buffer in self.buffers.list() {
            self.buffers.fill(buffer.start(), buffer.size, 0)?;
        }
        Ok(())
    }
}

fn merged(extents: impl Iterator<Item = Extent>) -> Vec<Extent> {
    let mut extents = Vec::from_iter(extents);
    extents.sort_by_key(|it| (it.buffer.0, it.offset));
    extents.dedup_by(|next, last| last.union(next).map(|both| *last = both).is_some());
    extents
}

fn copy(extents: &[Extent], from: &mut Buffers, to: &mut Buffers) -> Result<(), Error> {
    for extent in extents {
        for part in (0..).map_while(|index| extent.part(index * CHUNK, CHUNK)) {
            to.write(part.address(), &from.bytes(part))?;
        }
    }
    Ok(())
}
