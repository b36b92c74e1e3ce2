//! Starts, watches and stops VMs.
//!
//! A [`Fleet`] holds [`Vm`]s by name. Each has a thread that starts its processes through one of
//! the [`drivers`] and then watches them. Whatever the driver, the VM's llama-server answers on a
//! Unix socket.

#![forbid(unsafe_code)]

mod admission;
pub mod drivers;
mod error;
pub mod fit;
mod fleet;
pub mod gpu;
mod group;
mod home;
mod lease;
mod log;
pub mod named;
mod placement;
mod pressure;
mod prune;
mod room;
mod roster;
mod run_dir;
mod scheduler;
mod server;
mod settings;
mod shares;
pub mod snapshot;
mod socket;
mod status;
mod supervisor;
mod target;
mod vm;
mod weights;
pub mod worker;

pub use admission::{RequestSize, TooLarge};
pub use control::Kernels;
pub use error::Error;
pub use fleet::{Fleet, Limits};
pub use home::Home;
pub use lease::{ActiveRequest, QueuedRequest, Refusal};
pub use log::Log;
pub use run_dir::{RunDir, SocketPath};
pub use settings::{DeviceKind, DriverKind, Idle, Settings, Span};
pub use status::Status;
pub use target::Target;
pub use vm::Vm;
