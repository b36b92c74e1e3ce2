//! A user's stored state: `config.toml`, named VMs and remotes. [`Home::resolve`] says what a name
//! stands for, for every command and every request. Nothing here starts a process.

#![forbid(unsafe_code)]

pub mod config;
mod environment;
mod error;
mod folders;
pub mod limits;
pub mod pins;
mod record;
mod registry;
mod remote;
mod resolve;
mod run_dir;
mod settings;
mod target;

pub use plan::DriverKind;

pub use config::Config;
pub use environment::{Environment, PinnedFile, PinnedModel};
pub use error::{Error, check_name};
pub use folders::Home;
pub use record::Record;
pub use registry::Registry;
pub use remote::{Remote, Remotes, api_base_path};
pub use resolve::Destination;
pub use run_dir::{RunDir, SocketPath};
pub use settings::{DeviceKind, HumanDuration, Idle, Settings, host_cores, host_memory};
pub use target::Target;
