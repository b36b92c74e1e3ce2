//! Weights in the layout that their kernels multiply fastest on this CPU.
//!
//! Native llama.cpp repacks at every start, into memory of its own. We repack once, in a process
//! that no guest reaches, into a file that every device maps read-only.

mod repacked;
mod tiles;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use check::{Layout, to_usize};
use control::{Kernels, PACK_MAGIC, TensorLocation};
use ggml_sys::Tensor;
use weights::pack::{ALIGN, Entry, Pack, TILES, Trailer};
use weights::{HUGE_PAGE, Region};
use zerocopy::IntoBytes;

use crate::backend::Backend;
use crate::{Error, Ggml};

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
    let layout = Layout::dense(weight.r#type, ne)?;
    let bytes = model.bytes().get(to_usize(weight.offset)..)?;
    Some((layout, bytes.get(..to_usize(layout.span()))?))
}

/// ggml's repacked copy of `plain`, which lies at `offset` in the model file.
pub(crate) fn find(pack: &Pack, backend: &Backend, offset: u64, plain: &Tensor) -> Option<Tensor> {
    let (entry, packed) = pack.entry(offset)?;
    if (entry.offset, entry.r#type, packed.ne, packed.nb)
        != (offset, plain.r#type, plain.ne, plain.nb)
    {
        return None;
    }
    let (tensor, size) = backend
        .repackings()
        .get(entry.repacking as usize)?
        .tensor(plain);
    let bytes = pack.bytes(entry)?.get(..to_usize(size))?;
    Some(Tensor {
        data: bytes.as_ptr().cast_mut().cast(),
        ..tensor
    })
}
