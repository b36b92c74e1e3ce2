//! The files that a guest may name ranges of, and their repacked copies.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use check::{BufferInfo, Extent, Layout, Rule};
use control::Attachment;
use ggml_sys::Tensor;
use wire::message::Address;

use crate::Error;
use crate::backend::Backend;
use crate::pack::Pack;
use crate::region::{self, Region};

/// An attached file. It is only ever mapped, never parsed.
#[derive(Debug)]
pub struct Weights {
    pub region: Region,
    pack: Option<Pack>,
}

impl Weights {
    pub fn open(attachment: &Attachment) -> Result<Self, Error> {
        let pack = attachment
            .pack
            .as_deref()
            .map(|path| Pack::new(map(path)?).ok_or_else(|| Error::Pack(path.into())));
        Ok(Self {
            region: map(&attachment.path)?,
            pack: pack.transpose()?,
        })
    }

    /// Checks a range that the guest names.
    pub fn range(&self, offset: u64, size: u64) -> Result<Range<usize>, Rule> {
        let file = BufferInfo {
            size: self.region.len() as u64,
            writable: false,
            page_offset: 0,
        };
        let start = Address {
            offset,
            ..Address::NONE
        };
        Extent::check(start, size, Some(file), false).map(region::range)
    }

    /// The repacked copy of `plain`, which lies at `offset` in the file, if there is one.
    pub fn repacked(&self, backend: &Backend, offset: u64, plain: &Tensor) -> Option<Tensor> {
        self.pack.as_ref()?.find(backend, offset, plain)
    }

    /// Our kernels' packed copy of the tensor at `offset` in the file, if there is one.
    pub fn strips(&self, offset: u64, layout: &Layout) -> Option<&[u8]> {
        self.pack.as_ref()?.strips(offset, layout)
    }
}

pub fn map(path: &Path) -> Result<Region, Error> {
    File::open(path)
        .and_then(|file| Region::of_file(&file))
        .map_err(Error::io(format!("map {}", path.display())))
}
