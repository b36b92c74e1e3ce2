//! The executor: one jailed process for each model. It holds the one copy of the weights and its VMs' KV
//! caches, and runs the steps of all those VMs in shared passes.
//!
//! It trusts no device, runs no ggml code and parses no graph. A device sends it a [`lower::Model`] once,
//! and then [steps](lower::step). Both are checked here again, and a step names only its own VM's buffers.
//!
//! - [`protocol`] has the messages, and [`Client`] is the device's end.
//! - `vm` checks and does one VM's commands.
//! - `batcher` decides which steps share a pass, and `server` runs that on the `hardware`.

mod batcher;
mod client;
mod error;
mod hardware;
mod link;
mod memory;
pub mod protocol;
mod server;
mod vm;

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::RawFd;

use control::ExecutorJob;

pub use client::{Client, Usage};
pub use error::Error;
pub use server::Server;

/// Does the job that the inherited descriptor `description` holds, until the host hangs up.
pub fn main(description: RawFd) -> Result<(), Error> {
    let take = |fd| jail::take_inherited(fd).map_err(io::Error::other);
    let reader = BufReader::new(File::from(take(description)?));
    let job: ExecutorJob = serde_json::from_reader(reader).map_err(io::Error::from)?;
    let mut server = Server::new(&job.config)?;
    server.report_to(take(job.scheduler)?.into(), take(job.meter)?.into())?;
    server.serve(&take(job.members)?.into())
}
