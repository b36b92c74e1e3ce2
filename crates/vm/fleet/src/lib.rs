//! Many VMs. A process has one [`Fleet`], which starts a VM when a request needs it, queues requests,
//! finds memory, restarts what crashes and suspends what is idle.
//!
//! A request enters in `request`. Each VM's life is one task in `supervisor`, which reaches the real
//! VM only through [`vmm::Instance`], so tests run it on a fake one.

#![forbid(unsafe_code)]

mod admission;
mod capacity;
mod catalog;
mod clones;
mod device_time;
mod edit;
mod edit_environment;
mod error;
mod fleet;
mod gpu_memory;
mod instances;
mod latest_gpu;
mod launcher;
mod memory;
mod model_sizes;
mod named;
mod prompt_caches;
mod prompt_life;
mod prune;
mod public;
mod request;
mod room;
mod slots;
mod snapshot_cache;
mod status;
mod supervisor;
mod table;
pub mod tags;
mod vm;

pub use admission::{RequestSize, TooLarge};
pub use catalog::{Catalog, CloneOptions};
pub use clones::VmClone;
pub use edit::{Edit, Edited};
pub use edit_environment::{Change, EnvironmentEdit, check_environment};
pub use error::{Cause, Error, Refusal};
pub use fleet::Fleet;
pub use launcher::{HostLauncher, Launcher};
pub use named::{Outcome, VmCommand};
pub use prune::{prune, remove_model};
pub use request::{ActiveRequest, Request};
pub use slots::SlotRequest;
pub use snapshot_cache::SnapshotCache;
pub use status::{Phase, Status};
pub use vm::Vm;
