//! Mapped memory, for a device or an executor: a model's files, their packed copies, and buffers.

pub mod pack;
mod region;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use check::{BufferInfo, Extent, Layout, Rule};
use control::Attachment;
use wire::message::Address;

use self::pack::Pack;
pub use self::region::{HUGE_PAGE, Region, range};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot map {}: {}", .0.display(), .1)]
    Map(PathBuf, std::io::Error),
    #[error("the repacked weights in {} have no valid index", .0.display())]
    Pack(PathBuf),
}

/// An attached file. It is only ever mapped, never parsed.
#[derive(Debug)]
pub struct Weights {
    pub region: Region,
    pub pack: Option<Pack>,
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
            size: self.region.bytes().len() as u64,
            writable: false,
            page_offset: 0,
        };
        let start = Address {
            offset,
            ..Address::NONE
        };
        Extent::check(start, size, Some(file), false).map(range)
    }

    /// Our kernels' packed copy of the tensor at `offset` in the file, if there is one.
    pub fn strips(&self, offset: u64, layout: &Layout) -> Option<&[u8]> {
        self.pack.as_ref()?.strips(offset, layout)
    }
}

pub fn map(path: &Path) -> Result<Region, Error> {
    File::open(path)
        .and_then(|file| Region::of_file(&file))
        .map_err(|cause| Error::Map(path.into(), cause))
}
