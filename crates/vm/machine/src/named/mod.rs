//! Named VMs: a pinned engine and model, settings, and snapshots.

mod order;
pub(crate) mod pins;
mod record;
mod registry;

use std::path::PathBuf;

pub use order::{Outcome, VmCommand};
pub use record::Record;
pub use registry::{Listed, Registry};

const MAX_NAME_BYTES: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} will not do: a VM's name or tag has 1 to {MAX_NAME_BYTES} letters, digits and . _ - and starts with a letter or a digit"
    )]
    Name(String),
    #[error(
        "there is no VM {0:?}; `nearmetal vm ls` lists them, and `nearmetal vm create` makes one"
    )]
    Unknown(String),
    #[error(
        "there is a VM {0} already; change it with `nearmetal vm set {0}`, or choose another name"
    )]
    Exists(String),
    #[error("{0} is the name of a model; choose another for the VM")]
    IsModel(String),
    #[error("{0} was changed by another command just now; try again")]
    Changed(String),
    #[error("{name} has no snapshot {tag:?}; `nearmetal vm snapshots {name}` lists them")]
    UnknownTag { name: String, tag: String },
    #[error(
        "{name} has a snapshot {tag} already; choose another tag, or first run `nearmetal vm rm {name}@{tag}`"
    )]
    TagExists { name: String, tag: String },
    #[error("the VM {vm} needs the model {model}; first run `nearmetal vm rm {vm}`")]
    Needs { vm: String, model: String },
    #[error("{} is damaged: {cause}; restore a snapshot over it, or remove the VM with `nearmetal vm rm`", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("{} has version {version}, which is newer than this nearmetal reads; upgrade it", path.display())]
    Newer { path: PathBuf, version: u32 },
    #[error("the new VM did not start, so {name} stays as it was: {cause}")]
    Stays { name: String, cause: String },
    #[error(
        "{0}. Nothing was changed; with --cold, the model and the settings are used without the saved state"
    )]
    State(crate::snapshot::Error),
    #[error(transparent)]
    Files(#[from] files::Error),
}

/// A name or a tag is a file's name, and follows a command as a word.
pub fn check_name(name: &str) -> Result<(), Error> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let is_good = name.len() <= MAX_NAME_BYTES
        && name.chars().all(is_plain)
        && name.starts_with(char::is_alphanumeric);
    is_good
        .then_some(())
        .ok_or_else(|| Error::Name(name.chars().take(2 * MAX_NAME_BYTES).collect()))
}
