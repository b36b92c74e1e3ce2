//! The HTTP API in front of the VMs and remotes, and the owner's control socket. It trusts no VM.
//!
//! A request passes the `gate`, is read as a `request`, gets a `target`, and becomes an `exchange`,
//! which relays the answer and keeps its account.

#![forbid(unsafe_code)]

mod api;
mod claim;
mod client;
pub mod config;
mod control;
mod events;
mod exchange;
mod failure;
mod gate;
mod http;
pub mod remote;
mod request;
mod route;
mod server;
mod target;
pub mod text;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

pub use claim::Claim;
pub use client::{Chat, Client};
pub use config::Config;
pub use server::Gateway;

const CONTROL_SOCKET: &str = "gateway.sock";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is in use by another program; stop that, or choose another port with --listen")]
    Busy(SocketAddr),
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error(
        "{0} is not a loopback address, so callers need a key, and there is none; make one with `nearmetal key add NAME`, or listen on 127.0.0.1"
    )]
    Exposed(SocketAddr),
    #[error("a gateway is already running for {}; use it, stop it, or set another NEARMETAL_HOME", .0.display())]
    Running(PathBuf),
    #[error(
        "the gateway is not running, or is still being set up; start it with `nearmetal serve`"
    )]
    NotRunning,
    #[error("the connection to the gateway failed: {0}")]
    Connection(String),
    /// In the gateway's own words.
    #[error("{0}")]
    Refused(String),
    #[error("{name} did not start: {cause}")]
    Start { name: String, cause: String },
    #[error("{}, line {line}: {cause}", path.display())]
    Config {
        path: PathBuf,
        line: usize,
        cause: String,
    },
    #[error(transparent)]
    Remote(#[from] remote::Error),
    #[error(transparent)]
    Keys(#[from] keys::Error),
    #[error(transparent)]
    Ledger(#[from] ledger::Error),
    #[error(transparent)]
    Machine(#[from] machine::Error),
    #[error(transparent)]
    Files(#[from] files::Error),
}

/// Keeps work off the runtime's one thread, which carries every stream's tokens.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task too.
        Err(_) => std::future::pending().await,
    }
}

/// Goes through `bytes` here if that is quicker than waking another thread.
async fn sized<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes <= 128 << 10 {
        work()
    } else {
        blocking(work).await
    }
}
