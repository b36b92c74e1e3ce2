//! A tensor's layout together with its place.

use crate::{Layout, Place};

/// A tensor of a checked graph. Every element lies inside `place`, and is aligned for its type.
///
/// Only [`Graph::view`](crate::Graph::view) makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct View {
    /// The tensor's number in its graph.
    pub tensor: usize,
    pub layout: Layout,
    pub place: Place,
}

impl View {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.place.overlaps(&other.place)
    }

    /// Whether each element of one is the same bytes as that element of the other.
    pub fn coincides(&self, other: &Self) -> bool {
        (self.place, self.layout) == (other.place, other.layout)
    }
}
