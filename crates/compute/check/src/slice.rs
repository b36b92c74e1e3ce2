//! Cuts a graph wherever a node trusts values that the nodes before it may have written.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use crate::index::Constraint;
use crate::{Extent, Indices, Layout, Refusal, Rule, Tensor};

/// Nodes that may run without a stop, once `indices` have passed their check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Slice {
    /// Indices into the graph's nodes, not counting leaves.
    pub nodes: Range<usize>,
    pub indices: Vec<Indices>,
}

/// What some kernels assume in place of a constraint of the CPU's, if anything.
type Adapt = fn(Constraint) -> Option<Constraint>;

/// Cuts a graph into slices. A cut comes only before a node that trusts values, so never inside the
/// CPU's one fusion, of `RMS_NORM` and `MUL`.
pub(crate) fn cut(
    tensors: &[Tensor],
    extents: &[Option<Extent>],
    adapt: Adapt,
) -> Result<Vec<Slice>, Refusal> {
    let mut slices = Vec::new();
    let mut builder = SliceBuilder::at(0);
    for (number, tensor) in tensors.iter().enumerate() {
        if let Some(result) = extents[number].filter(|_| tensor.computes()) {
            if let Some(indices) = trusted(number, tensors, extents, adapt) {
                if indices.extent.overlaps(&result) {
                    return Err(Rule::Aliasing.at(number));
                }
                if builder.written.overlaps(indices.extent) {
                    let next = SliceBuilder::at(builder.slice.nodes.end);
                    slices.push(std::mem::replace(&mut builder, next).slice);
                }
                builder.require(indices);
            }
            builder.written.insert(result);
        }
        builder.slice.nodes.end += usize::from(tensor.is_node);
    }
    slices.push(builder.slice);
    Ok(slices)
}

fn trusted(
    node: usize,
    tensors: &[Tensor],
    extents: &[Option<Extent>],
    adapt: Adapt,
) -> Option<Indices> {
    let (operand, values) = tensors[node].deferred.trusts?;
    Some(Indices {
        node,
        extent: extents[usize::from(operand)]?,
        layout: tensors[usize::from(operand)].layout,
        values: adapt(values)?,
    })
}

struct SliceBuilder {
    slice: Slice,
    written: RangeSet,
    required: HashSet<(Extent, Layout, Constraint)>,
}

impl SliceBuilder {
    fn at(node: usize) -> Self {
        Self {
            slice: Slice {
                nodes: node..node,
                indices: Vec::new(),
            },
            written: RangeSet::default(),
            required: HashSet::new(),
        }
    }

    /// Adds a check, once: every layer stores to its KV cache by the same indices.
    fn require(&mut self, indices: Indices) {
        if self
            .required
            .insert((indices.extent, indices.layout, indices.values))
        {
            self.slice.indices.push(indices);
        }
    }
}

/// A set of bytes, as disjoint ranges. It maps a buffer and a start to an end.
#[derive(Default)]
struct RangeSet(BTreeMap<(u64, u64), u64>);

impl RangeSet {
    fn overlaps(&self, extent: Extent) -> bool {
        self.last_in(extent.buffer.0, &(extent.offset..extent.end()))
            .is_some()
    }

    fn insert(&mut self, extent: Extent) {
        let buffer = extent.buffer.0;
        let mut bytes = extent.offset..extent.end();
        while let Some(old) = self.last_in(buffer, &bytes) {
            if old.start <= bytes.start && bytes.end <= old.end {
                return;
            }
            self.0.remove(&(buffer, old.start));
            bytes = bytes.start.min(old.start)..bytes.end.max(old.end);
        }
        self.0.insert((buffer, bytes.start), bytes.end);
    }

    /// The last range that shares a byte with `bytes`.
    fn last_in(&self, buffer: u64, bytes: &Range<u64>) -> Option<Range<u64>> {
        let (&(_, start), &end) = self.0.range((buffer, 0)..(buffer, bytes.end)).next_back()?;
        (bytes.start < end).then_some(start..end)
    }
}
