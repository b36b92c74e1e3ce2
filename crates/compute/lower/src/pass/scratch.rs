//! The tensors of a pass: weights, KV caches, and intermediates in scratch memory.

use std::ops::Range;

use check::{BufferInfo, Layout, View};
use ggml_sys::Type;
use wire::message::{Address, Handle};
use zerocopy::{Immutable, IntoBytes};

use crate::model::Weight;

const ALIGNMENT: u64 = 64;
/// A file's handle is its number, and a cache's is its address.
const SCRATCH: Handle = Handle(u64::MAX);

/// The memory that a tensor's extent counts from.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Scratch,
    File(usize),
    /// The buffer of a KV cache, at this address.
    Cache(u64),
}

#[derive(Debug, Default)]
pub struct Tensors {
    /// By number.
    pub all: Vec<(Source, View)>,
    /// What the start of the scratch memory must hold.
    pub inputs: Vec<u8>,
    pub scratch_bytes: u64,
}

impl Tensors {
    /// A matrix of indices or a mask. All come before the first intermediate.
    pub fn input<T: IntoBytes + Immutable>(
        &mut self,
        r#type: Type,
        rows: u64,
        values: &[T],
    ) -> View {
        let view = self.allocate(r#type, values.len() as u64 / rows, rows);
        self.inputs.resize(check::to_usize(view.extent.offset), 0);
        self.inputs.extend_from_slice(values.as_bytes());
        view
    }

    pub fn allocate(&mut self, r#type: Type, columns: u64, rows: u64) -> View {
        let (layout, offset) = (dense(r#type, [columns, rows, 1, 1]), self.scratch_bytes);
        self.scratch_bytes += layout.span().next_multiple_of(ALIGNMENT);
        self.add(Source::Scratch, SCRATCH, self.scratch_bytes, offset, layout)
    }

    pub fn weight(&mut self, weight: &Weight, files: &[u64]) -> View {
        let view = weight.view(self.all.len(), files);
        let view = view.expect("the model has been checked");
        self.all.push((Source::File(weight.file), view));
        view
    }

    pub fn in_cache(&mut self, buffer: &Range<u64>, offset: u64, layout: Layout) -> View {
        let (start, size) = (buffer.start, buffer.end - buffer.start);
        self.add(Source::Cache(start), Handle(start), size, offset, layout)
    }

    /// The bytes of an intermediate from its row `first` on, in another layout.
    pub fn within(&mut self, whole: &View, first: u64, layout: Layout) -> View {
        let offset = whole.extent.offset + first * whole.layout.nb[1];
        self.add(Source::Scratch, SCRATCH, whole.extent.end(), offset, layout)
    }

    /// Some rows of an intermediate matrix.
    pub fn rows(&mut self, whole: &View, rows: Range<u64>) -> View {
        let shape = [whole.layout.ne[0], rows.end - rows.start, 1, 1];
        self.within(whole, rows.start, dense(whole.layout.r#type, shape))
    }

    fn add(
        &mut self,
        source: Source,
        buffer: Handle,
        size: u64,
        offset: u64,
        layout: Layout,
    ) -> View {
        let info = BufferInfo {
            size,
            writable: true,
            page_offset: 0,
        };
        let view = View::check(self.all.len(), layout, Address { buffer, offset }, info);
        let view = view.expect("the model and the steps have been checked");
        self.all.push((source, view));
        view
    }
}

pub fn dense(r#type: Type, shape: [u64; 4]) -> Layout {
    Layout::dense(r#type as u32, shape).expect("the limits keep a pass small")
}

/// Rows of whole heads, by element, row and head, as attention takes them.
pub fn by_head(r#type: Type, [width, rows, heads]: [u64; 3]) -> Layout {
    let (element, row) = (r#type.block_bytes(), r#type.block_bytes() * width * heads);
    let strides = [element, row, element * width, row * rows];
    Layout::check(r#type as u32, [width, rows, heads, 1], strides)
        .expect("the limits keep a pass small")
}
