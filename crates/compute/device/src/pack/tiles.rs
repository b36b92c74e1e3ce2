//! Our kernels' layout for a weight: strips of 16 interleaved rows.

use std::ops::Range;

use check::{Layout, to_usize};
use kernels::Format;

/// Passes each strip of a dense weight to `write`. `None` if we have no kernel for its type.
pub fn write<E>(
    layout: &Layout,
    bytes: &[u8],
    mut write: impl FnMut(&[u8]) -> Result<(), E>,
) -> Option<Result<(), E>> {
    let (format, [_, row, matrix, _]) = (Format::of(layout.r#type)?, layout.nb.map(to_usize));
    let mut strips = bytes
        .chunks(matrix)
        .flat_map(|matrix| matrix.chunks(Format::ROWS * row));
    let mut buffer = Vec::new();
    Some(strips.try_for_each(|rows| write(format.pack(rows.chunks(row), &mut buffer))))
}

/// The byte range of `view`'s strips among the strips of the dense weight `whole`. The view starts
/// at `offset`, and may be the whole weight, or rows of its first matrix from the top of a strip.
pub fn locate(whole: &Layout, offset: u64, view: &Layout) -> Option<Range<u64>> {
    let strip = Format::ROWS as u64 * whole.nb[1];
    let matrix = view.ne[1].div_ceil(Format::ROWS as u64) * strip;
    let is_some_rows = (view.r#type, view.ne[0], view.nb[1])
        == (whole.r#type, whole.ne[0], whole.nb[1])
        && view.ne[2..] == [1, 1]
        && offset.is_multiple_of(strip)
        && offset.checked_add(view.span())? <= whole.nb[2];
    (is_some_rows || (offset, view) == (0, whole)).then(|| offset..offset + matrix * view.ne[2])
}
