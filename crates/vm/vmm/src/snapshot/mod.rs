//! The snapshot file. `docs/reference/vms.md` describes its format.

mod conditions;
mod draft;
mod file;
pub(crate) mod pages;
mod portable;

pub use conditions::Conditions;
pub(crate) use conditions::stamp;
pub use draft::{Draft, link, sweep};
pub use file::{Manifest, Part, SavedState, Snapshot, VirtualHardware};
