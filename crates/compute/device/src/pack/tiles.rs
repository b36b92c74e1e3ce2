//! Our kernels' layout for a weight: strips of 16 interleaved rows.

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
