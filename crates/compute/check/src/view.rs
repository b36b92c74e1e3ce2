//! A tensor's layout together with its extent.

use crate::{Extent, Layout};

/// A tensor of a checked graph. Every element lies inside `extent`, and is aligned for its type.
///
/// Only [`Graph::view`](crate::Graph::view) makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct View {
    /// The tensor's number in its graph.
    pub tensor: usize,
    pub layout: Layout,
    pub extent: Extent,
}

impl View {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.extent.overlaps(&other.extent)
    }

    /// Whether the two views have each element in the same bytes.
    pub fn coincides(&self, other: &Self) -> bool {
        (self.extent, self.layout) == (other.extent, other.layout)
    }
}
