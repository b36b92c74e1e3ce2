//! The bytes behind a graph's views. Each access is checked against its view once more.

use std::marker::PhantomData;
use std::ops::Range;

use check::{View, to_usize};
use ggml_sys::Type;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::BadIndex;

#[derive(Clone, Copy, Debug)]
pub struct Binding {
    /// The first byte of the tensor's extent.
    pub data: *mut u8,
    /// The tensor's [packed](crate::Format::pack) copy, if it has one.
    pub packed: Option<*const [u8]>,
}

#[derive(Debug)]
pub struct Bindings(Vec<Option<Binding>>);

// SAFETY: these are only addresses, dereferenced under the safety conditions of `Runner::run`.
unsafe impl Sync for Bindings {}

impl Bindings {
    /// `views` are those of all tensors, in the order of their numbers.
    ///
    /// # Safety
    /// Each `data` must be the address of its view's extent, and each `packed` be read-only.
    pub unsafe fn new(
        views: impl Iterator<Item = Option<View>>,
        mut bind: impl FnMut(&View) -> Binding,
    ) -> Self {
        Self(views.map(|view| view.as_ref().map(&mut bind)).collect())
    }

    pub(crate) fn tensor(&self, view: &View) -> Tensor<'_> {
        let binding = self.0[view.tensor].expect("the view is of this graph");
        Tensor {
            number: view.tensor,
            r#type: view.layout.r#type,
            ne: view.layout.ne.map(to_usize),
            nb: view.layout.nb.map(to_usize),
            bytes: Bytes {
                start: binding.data,
                len: to_usize(view.extent.size),
                owner: PhantomData,
            },
            // SAFETY: the pack is read-only, and mapped while kernels run.
            packed: binding.packed.map(|packed| unsafe { &*packed }),
        }
    }
}

/// Memory of which threads may write disjoint parts at once.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a> {
    start: *mut u8,
    len: usize,
    owner: PhantomData<&'a ()>,
}

// SAFETY: whoever writes a part promises that no other thread is using it.
unsafe impl Sync for Bytes<'_> {}

impl<'a> Bytes<'a> {
    pub fn of(bytes: &'a mut [u8]) -> Self {
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            owner: PhantomData,
        }
    }

    /// `count` elements, from the byte at `offset`.
    #[inline(always)]
    pub fn get<T: FromBytes + Immutable>(&self, offset: usize, count: usize) -> &'a [T] {
        // SAFETY: the part is in bounds and aligned, any bytes are a `T`, and no thread writes it.
        unsafe { &*self.part(offset, count) }
    }

    /// # Safety
    /// The bytes must be writable, and no other reference to them may exist while this one does.
    #[inline(always)]
    pub unsafe fn get_mut<T: FromBytes + IntoBytes>(
        &self,
        offset: usize,
        count: usize,
    ) -> &'a mut [T] {
        // SAFETY: the part is in bounds and aligned, any bytes are a `T`; the rest is promised.
        unsafe { &mut *self.part(offset, count) }
    }

    /// An unchecked address, for prefetching only.
    #[inline(always)]
    pub fn address(&self, offset: usize) -> *const u8 {
        self.start.wrapping_add(offset)
    }

    #[inline(always)]
    fn part<T>(&self, offset: usize, count: usize) -> *mut [T] {
        let start = self.start.wrapping_add(offset).cast::<T>();
        assert!(
            offset <= self.len
                && count <= (self.len - offset) / size_of::<T>()
                && start.is_aligned()
        );
        std::ptr::slice_from_raw_parts_mut(start, count)
    }
}

/// A row's index in each of the upper three dimensions.
pub(crate) type Row = [usize; 3];

/// A view, with its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    number: usize,
    pub r#type: Type,
    pub ne: [usize; 4],
    pub nb: [usize; 4],
    pub bytes: Bytes<'a>,
    pub packed: Option<&'a [u8]>,
}

impl<'a> Tensor<'a> {
    pub fn rows(&self) -> usize {
        self.ne[1..].iter().product()
    }

    /// The row with this number, counting through all planes.
    #[inline(always)]
    pub fn row(&self, number: usize) -> Row {
        let plane = number / self.ne[1];
        [number % self.ne[1], plane % self.ne[2], plane / self.ne[2]]
    }

    #[inline(always)]
    pub fn offset(&self, [row, plane, cube]: Row) -> usize {
        row * self.nb[1] + plane * self.nb[2] + cube * self.nb[3]
    }

    /// The offset of the row that broadcasts to `row` of a larger tensor.
    #[inline(always)]
    pub fn repeated_offset(&self, row: Row) -> usize {
        let wrap = |axis: usize| match self.ne[axis + 1] {
            count if row[axis] < count => row[axis],
            count => row[axis] % count,
        };
        self.offset([wrap(0), wrap(1), wrap(2)])
    }

    /// A whole row of a type that is not quantised. Rows broadcast.
    #[inline(always)]
    pub fn elements<T: FromBytes + Immutable>(&self, row: Row) -> &'a [T] {
        self.bytes.get(self.repeated_offset(row), self.ne[0])
    }

    /// The size in bytes of `elements` elements of a row.
    #[inline(always)]
    pub fn bytes_for(&self, elements: usize) -> usize {
        elements / to_usize(self.r#type.block_elements()) * to_usize(self.r#type.block_bytes())
    }

    /// An element of an I32 or I64 tensor.
    #[inline(always)]
    pub fn integer(&self, row: Row, column: usize) -> i64 {
        let offset = self.offset(row) + column * self.nb[0];
        match self.r#type {
            Type::I64 => self.bytes.get::<i64>(offset, 1)[0],
            _ => self.bytes.get::<i32>(offset, 1)[0].into(),
        }
    }

    /// Reads an index, which must be under `limit` or lie in `none`.
    #[inline(always)]
    pub fn index(
        &self,
        row: Row,
        column: usize,
        limit: usize,
        none: Range<i64>,
    ) -> Result<Option<usize>, BadIndex> {
        let value = self.integer(row, column);
        match usize::try_from(value) {
            Ok(index) if index < limit => Ok(Some(index)),
            _ if none.contains(&value) => Ok(None),
            _ => Err(BadIndex {
                tensor: self.number,
                value,
                limit,
            }),
        }
    }
}
