//! Weights in the layout that their kernels multiply fastest on this CPU.
//!
//! Native llama.cpp repacks at every start, into memory of its own. We repack once, in a process
//! that no guest reaches, into a file that every device maps read-only.
//!
//! The file is the tensors' bytes, then an [`Entry`] for each by rising offset, then a [`Trailer`].

mod repacked;
mod tiles;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use check::{Layout, to_usize};
use control::{Kernels, PACK_MAGIC, TensorLocation};
use ggml_sys::{MAX_DIMS, Tensor, Type};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::backend::Backend;
use crate::region::{HUGE_PAGE, Region};
use crate::{Error, Ggml, weights};

const _: () = assert!(control::PACK_LAYOUT == kernels::Format::LAYOUT);

const ALIGN: usize = 64;
/// The value of [`Entry::repacking`] for our kernels' layout.
const TILES: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Entry {
    /// The weight's offset in the model file.
    offset: u64,
    ne: [u64; MAX_DIMS],
    r#type: u32,
    /// [`TILES`], or the layout's index in [`Backend::repackings`].
    repacking: u32,
    /// The copy's offset in the pack.
    start: u64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Trailer {
    entries: u64,
    magic: [u8; 8],
}

/// Packs each weight for which `kernels` have a layout.
pub fn write(
    engine: &Path,
    model: &Path,
    mut weights: Vec<TensorLocation>,
    kernels: Kernels,
    out: File,
) -> Result<(), Error> {
    let unwritten = |cause| Error::io("write the repacked weights")(cause);
    let repacker = match kernels.resolved() {
        Kernels::Auto => None,
        Kernels::Engine => Some(Backend::cpu(Ggml::load(engine)?, 1)),
    };
    let model = weights::map(model)?;
    let mut out = Writer {
        file: BufWriter::with_capacity(HUGE_PAGE, out),
        written: 0,
    };
    let mut entries = Vec::new();
    weights.sort_by_key(|weight| weight.offset);
    for weight in &weights {
        let Some((layout, bytes)) = locate(weight, &model) else {
            continue;
        };
        let start = out.written as u64;
        let packed = match &repacker {
            None => tiles::write(&layout, bytes, |strip| out.write(strip))
                .map(|outcome| (TILES, outcome)),
            Some(backend) => repacked::make(backend, &layout, bytes)?
                .map(|(number, it)| (number, out.write(it.bytes()))),
        };
        let Some((repacking, outcome)) = packed else {
            continue;
        };
        outcome.and_then(|()| out.align()).map_err(unwritten)?;
        entries.push(Entry {
            offset: weight.offset,
            ne: layout.ne,
            r#type: weight.r#type,
            repacking,
            start,
        });
    }
    let trailer = Trailer {
        entries: entries.len() as u64,
        magic: PACK_MAGIC,
    };
    out.write(&[entries.as_bytes(), trailer.as_bytes()].concat())
        .and_then(|()| out.file.flush())
        .map_err(unwritten)
}

struct Writer {
    file: BufWriter<File>,
    written: usize,
}

impl Writer {
    /// Writes in chunks that fill the buffer exactly. The page cache keeps the chunks in which a
    /// file was written, so it then holds huge pages.
    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(HUGE_PAGE - self.written % HUGE_PAGE));
            self.file.write_all(part)?;
            self.written += part.len();
        }
        Ok(())
    }

    fn align(&mut self) -> io::Result<()> {
        self.write(&[0; ALIGN][..self.written.next_multiple_of(ALIGN) - self.written])
    }
}

/// A weight's layout and bytes, if it is a whole matrix or a stack of matrices inside the file.
fn locate<'a>(weight: &TensorLocation, model: &'a Region) -> Option<(Layout, &'a [u8])> {
    let ne = match weight.dims[..] {
        [columns, rows] => [columns, rows, 1, 1],
        [columns, rows, experts] => [columns, rows, experts, 1],
        _ => return None,
    };
    let layout = dense(weight.r#type, ne)?;
    let bytes = model.bytes().get(to_usize(weight.offset)..)?;
    Some((layout, bytes.get(..to_usize(layout.span()))?))
}

/// A dense layout. `None` if it is empty, or if the checker would refuse it.
fn dense(raw_type: u32, ne: [u64; MAX_DIMS]) -> Option<Layout> {
    let r#type = Type::from_raw(raw_type)?;
    let row = (ne[0] / r#type.block_elements()).checked_mul(r#type.block_bytes())?;
    let matrix = row.checked_mul(ne[1])?;
    let nb = [
        r#type.block_bytes(),
        row,
        matrix,
        matrix.checked_mul(ne[2])?,
    ];
    Layout::check(raw_type, ne, nb)
        .ok()
        .filter(|layout| !layout.is_empty())
}

/// A mapped pack. The packer read an untrusted model, so its output is not trusted either.
#[derive(Debug)]
pub(crate) struct Pack {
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

    /// ggml's repacked copy of `plain`, which lies at `offset` in the model file.
    pub fn find(&self, backend: &Backend, offset: u64, plain: &Tensor) -> Option<Tensor> {
        let (entry, packed) = self.entry(offset)?;
        if (entry.offset, entry.r#type, packed.ne, packed.nb)
            != (offset, plain.r#type, plain.ne, plain.nb)
        {
            return None;
        }
        let (tensor, size) = backend
            .repackings()
            .get(entry.repacking as usize)?
            .tensor(plain);
        Some(Tensor {
            data: self
                .bytes(entry)?
                .get(..to_usize(size))?
                .as_ptr()
                .cast_mut()
                .cast(),
            ..tensor
        })
    }

    /// Our kernels' copy of the tensor at `offset` in the model file.
    pub fn strips(&self, offset: u64, layout: &Layout) -> Option<&[u8]> {
        let (entry, packed) = self
            .entry(offset)
            .filter(|(entry, _)| entry.repacking == TILES)?;
        let range = tiles::locate(&packed, offset.checked_sub(entry.offset)?, layout)?;
        self.bytes(entry)?
            .get(to_usize(range.start)..to_usize(range.end))
    }

    /// The last entry that starts at or before `offset`.
    fn entry(&self, offset: u64) -> Option<(&Entry, Layout)> {
        let entry =
            self.entries[..self.entries.partition_point(|entry| entry.offset <= offset)].last()?;
        Some((entry, dense(entry.r#type, entry.ne)?))
    }

    /// The pack's bytes from the start of an entry's copy on.
    fn bytes(&self, entry: &Entry) -> Option<&[u8]> {
        let start = to_usize(entry.start);
        self.region
            .bytes()
            .get(start..)
            .filter(|_| start.is_multiple_of(ALIGN))
    }
}
