//! A tensor's layout together with its extent.

use wire::message::Address;

use crate::{BufferInfo, Extent, Layout, Rule};

/// A checked tensor. Every element lies inside `extent`, and is aligned for its type.
///
/// Only [`Graph::view`](crate::Graph::view) and [`View::check`] make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct View {
    /// The tensor's number in its graph.
    pub tensor: usize,
    pub layout: Layout,
    pub extent: Extent,
}

impl View {
    /// Checks a tensor that is in no graph.
    pub fn check(
        tensor: usize,
        layout: Layout,
        address: Address,
        buffer: BufferInfo,
    ) -> Result<Self, Rule> {
        let extent = Extent::check(address, layout.span(), Some(buffer), false)?;
        if !(buffer.page_offset + extent.offset).is_multiple_of(layout.alignment()) {
            return Err(Rule::Alignment(extent.offset));
        }
        Ok(Self {
            tensor,
            layout,
            extent,
        })
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.extent.overlaps(&other.extent)
    }

    /// Whether the two views have each element in the same bytes.
    pub fn coincides(&self, other: &Self) -> bool {
        (self.extent, self.layout) == (other.extent, other.layout)
    }
}
