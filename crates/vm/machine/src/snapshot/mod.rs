//! Saved VMs. `docs/snapshots.md` describes the file, and which snapshot a VM starts from.

mod conditions;
mod draft;
mod file;
pub(crate) mod pages;
mod shelf;
mod source;
mod take;

use std::io;
use std::path::PathBuf;

pub use conditions::Conditions;
pub(crate) use draft::{Draft, place, sweep};
pub use file::{Manifest, Part, Saved, Snapshot};
pub(crate) use shelf::SnapshotCache;
pub(crate) use source::Source;
pub(crate) use take::{keep_ready, suspend, take};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the snapshot {} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("the snapshot {} has version {version}, which is newer than this nearmetal reads; upgrade it", path.display())]
    Newer { path: PathBuf, version: u32 },
    #[error("the snapshot {} does not fit: {}", path.display(), differences.join("; "))]
    Mismatch {
        path: PathBuf,
        differences: Vec<String>,
    },
    #[error("the snapshot {} could not be resumed: {cause}", path.display())]
    Refused { path: PathBuf, cause: String },
    #[error("cannot write a snapshot in {}: {cause}", folder.display())]
    Write { folder: PathBuf, cause: io::Error },
    #[error("the VM did not come to rest; try again")]
    Restless,
    #[error(transparent)]
    Files(#[from] files::Error),
}
