//! The file of weights in the layout that their kernels multiply fastest on this CPU.
//!
//! It is the tensors' bytes, then an [`Entry`] for each by rising offset, then a [`Trailer`].

use std::ops::Range;

use check::{Layout, to_usize};
use control::PACK_MAGIC;
use kernels::Format;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Region;

const _: () = assert!(control::PACK_LAYOUT == Format::LAYOUT);

pub const ALIGN: usize = 64;
/// The value of [`Entry::repacking`] for our kernels' layout.
pub const TILES: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry {
    /// The weight's offset in the model file.
    pub offset: u64,
    pub ne: [u64; 4],
    pub r#type: u32,
    /// [`TILES`], or the index of one of ggml's layouts.
    pub repacking: u32,
    /// The copy's offset in the pack.
    pub start: u64,
}

#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Trailer {
    pub entries: u64,
    pub magic: [u8; 8],
}

/// A mapped pack. The packer read an untrusted model, so its output is not trusted either.
#[derive(Debug)]
pub struct Pack {
    region: Region,
    entries: Vec<Entry>,
}

impl Pack {
    pub fn new(region: Region) -> Option<Self> {
        let (rest, trailer) = Trailer::read_from_suffix(region.bytes())
            .ok()
            .filter(|(_, trailer)| trailer.magic == PACK_MAGIC)?;
        let entries = <[Entry]>::ref_from_suffix_with_elems(rest, trailer.entries.try_into().ok()?)
            .ok()?
            .1
            .to_vec();
        Some(Self { region, entries })
    }

    /// Our kernels' copy of the tensor at `offset` in the model file.
    pub fn strips(&self, offset: u64, layout: &Layout) -> Option<&[u8]> {
        let (entry, packed) = self
            .entry(offset)
            .filter(|(entry, _)| entry.repacking == TILES)?;
        let range = locate(&packed, offset.checked_sub(entry.offset)?, layout)?;
        self.bytes(entry)?
            .get(to_usize(range.start)..to_usize(range.end))
    }

    /// The last entry that starts at or before `offset`.
    pub fn entry(&self, offset: u64) -> Option<(&Entry, Layout)> {
        let entry =
            self.entries[..self.entries.partition_point(|entry| entry.offset <= offset)].last()?;
        Some((entry, Layout::dense(entry.r#type, entry.ne)?))
    }

    /// The pack's bytes from the start of an entry's copy on.
    pub fn bytes(&self, entry: &Entry) -> Option<&[u8]> {
        let start = to_usize(entry.start);
        self.region
            .bytes()
            .get(start..)
            .filter(|_| start.is_multiple_of(ALIGN))
    }
}

/// The byte range of `view`'s strips among the strips of the dense weight `whole`. The view starts
/// at `offset`, and may be the whole weight, or rows of its first matrix from the top of a strip.
fn locate(whole: &Layout, offset: u64, view: &Layout) -> Option<Range<u64>> {
    let strip = Format::ROWS as u64 * whole.nb[1];
    let matrix = view.ne[1].div_ceil(Format::ROWS as u64) * strip;
    let is_some_rows = (view.r#type, view.ne[0], view.nb[1])
        == (whole.r#type, whole.ne[0], whole.nb[1])
        && view.ne[2..] == [1, 1]
        && offset.is_multiple_of(strip)
        && offset.checked_add(view.span())? <= whole.nb[2];
    (is_some_rows || (offset, view) == (0, whole)).then(|| offset..offset + matrix * view.ne[2])
}
