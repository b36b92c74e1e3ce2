//! How attention's keys and values lie in the tables of the KV cache.

use check::View;
use ggml_sys::Type;
use wire::message::Handle;

use crate::Attention;
use crate::model::{Mismatch, need};
use crate::step::Cache;

/// The rows of a table that a view of its cells begins at, and has from one sequence to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub first_row: u64,
    pub sequence_rows: u64,
}

/// Whether a view has these strides, in each dimension that has more than one element.
pub fn has_strides(view: &View, strides: [u64; 4]) -> bool {
    (0..4).all(|it| view.layout.ne[it] == 1 || view.layout.nb[it] == strides[it])
}

/// Where the keys and the values lie in their tables, which must be alike. Each cell of each sequence
/// is then a row of the table.
pub fn placement(attention: &Attention, tables: [View; 2]) -> Result<Placement, Mismatch> {
    let [keys, values] = [(attention.keys, tables[0]), (attention.values, tables[1])];
    let are_halves = [keys.0, keys.1, values.0, values.1].map(|it| it.layout.r#type == Type::F16);
    need(are_halves == [true; 4], "a KV cache that is not F16")?;
    let sequences = attention.queries.layout.ne[3];
    let [first, second] = [keys, values].map(|(view, table)| locate(view, table, sequences));
    let are_alike = first == second
        && keys.0.layout.ne == values.0.layout.ne
        && keys.1.layout.ne == values.1.layout.ne;
    (first.filter(|_| are_alike)).ok_or(Mismatch("a KV cache of an unusual layout"))
}

fn locate(view: View, table: View, sequences: u64) -> Option<Placement> {
    let [width, _, heads, streams] = view.layout.ne;
    let row_bytes = 2 * width * heads;
    let start = view.extent.offset.checked_sub(table.extent.offset)?;
    let stride = if streams > 1 { view.layout.nb[3] } else { 0 };
    let fits = table.extent.contains(&view.extent)
        && table.layout.is_contiguous()
        && table.layout.ne[0] == width * heads
        && table.layout.ne[2..] == [1, 1]
        && [1, sequences].contains(&streams)
        && has_strides(&view, [2, row_bytes, 2 * width, stride])
        && start.is_multiple_of(row_bytes)
        && stride.is_multiple_of(row_bytes);
    fits.then(|| Placement {
        first_row: start / row_bytes,
        sequence_rows: stride / row_bytes,
    })
}

/// All layers' tables as one cache. They must be alike, and evenly spaced in one buffer.
pub fn of_tables(tables: &[View]) -> Result<(Handle, Cache), Mismatch> {
    let (first, unusual) = (tables[0], Mismatch("a KV cache of an unusual layout"));
    let pitch = tables[1].extent.offset.checked_sub(first.extent.offset);
    let cache = Cache {
        offset: first.extent.offset,
        pitch: pitch.filter(|&it| it >= first.extent.size).ok_or(unusual)?,
        rows: first.layout.ne[1].try_into().or(Err(unusual))?,
    };
    let is_in_place = |(index, it): (u64, &View)| {
        (it.extent.buffer, it.layout.ne) == (first.extent.buffer, first.layout.ne)
            && it.extent.offset.checked_sub(cache.offset) == cache.pitch.checked_mul(index)
    };
    let is_even =
        (cache.offset | cache.pitch).is_multiple_of(16) && (0..).zip(tables).all(is_in_place);
    is_even
        .then_some((first.extent.buffer, cache))
        .ok_or(unusual)
}
