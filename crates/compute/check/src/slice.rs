//! Cuts a graph wherever a node trusts values that the nodes before it may have written.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use crate::index::Values;
use crate::{Indices, Layout, Place, Refusal, Rule, Tensor};

/// Nodes that may run at one go, once `indices` have passed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Slice {
    /// Counted among the nodes alone.
    pub nodes: Range<usize>,
    pub indices: Vec<Indices>,
}

/// A cut comes only before a node that trusts values, so never inside the CPU's one fusion, of
/// `RMS_NORM` and `MUL`.
pub(crate) fn cut(tensors: &[Tensor], places: &[Option<Place>]) -> Result<Vec<Slice>, Refusal> {
    let mut slices = Vec::new();
    let mut open = Open::at(0);
    for (number, tensor) in tensors.iter().enumerate() {
        if let Some(result) = places[number].filter(|_| tensor.computes()) {
            if let Some(indices) = trusted(number, tensors, places) {
                if indices.place.overlaps(&result) {
                    return Err(Rule::Aliasing.at(number));
                }
                if open.written.overlaps(indices.place) {
                    let next = Open::at(open.slice.nodes.end);
                    slices.push(std::mem::replace(&mut open, next).slice);
                }
                open.require(indices);
            }
            open.written.insert(result);
        }
        open.slice.nodes.end += usize::from(tensor.is_node);
    }
    slices.push(open.slice);
    Ok(slices)
}

pub(crate) fn whole(tensors: &[Tensor], places: &[Option<Place>]) -> Slice {
    let mut open = Open::at(0);
    for (number, tensor) in tensors.iter().enumerate() {
        if let Some(result) = places[number].filter(|_| tensor.computes()) {
            if let Some(indices) = trusted(number, tensors, places)
                && !open.written.overlaps(indices.place)
            {
                open.require(indices);
            }
            open.written.insert(result);
        }
        open.slice.nodes.end += usize::from(tensor.is_node);
    }
    open.slice
}

fn trusted(node: usize, tensors: &[Tensor], places: &[Option<Place>]) -> Option<Indices> {
    let (operand, values) = tensors[node].caveats.trusts?;
    Some(Indices {
        node,
        place: places[usize::from(operand)]?,
        layout: tensors[usize::from(operand)].layout,
        values,
    })
}

/// The slice that is still growing.
struct Open {
    slice: Slice,
    written: Ranges,
    required: HashSet<(Place, Layout, Values)>,
}

impl Open {
    fn at(node: usize) -> Self {
        Self {
            slice: Slice {
                nodes: node..node,
                indices: Vec::new(),
            },
            written: Ranges::default(),
            required: HashSet::new(),
        }
    }

    /// Every layer stores to its cache by the same indices, and one check serves them all.
    fn require(&mut self, indices: Indices) {
        if self
            .required
            .insert((indices.place, indices.layout, indices.values))
        {
            self.slice.indices.push(indices);
        }
    }
}

/// A set of bytes, as disjoint ranges: from a buffer and a start to an end.
#[derive(Default)]
struct Ranges(BTreeMap<(u64, u64), u64>);

impl Ranges {
    fn overlaps(&self, place: Place) -> bool {
        self.last_in(place.buffer.0, &(place.offset..place.end()))
            .is_some()
    }

    fn insert(&mut self, place: Place) {
        let buffer = place.buffer.0;
        let mut bytes = place.offset..place.end();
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
