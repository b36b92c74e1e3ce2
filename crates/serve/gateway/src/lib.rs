//! The HTTP API in front of the VMs and remotes, and the owner's control socket. It trusts no VM.
//!
//! A request passes the `gate`, is read as a `request`, is given a destination by `access`, and becomes
//! an `exchange`, which has a VM or a remote answer it, and records its usage.

#![forbid(unsafe_code)]

mod access;
mod connections;
mod control;
mod exchange;
mod failure;
mod gate;
mod health;
mod history;
mod paths;
mod quota;
mod request;
mod reservation;
mod routes;
mod server;
mod shutdown;
mod state;
mod text;
mod unread;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

pub use reservation::Reservation;
pub use server::Gateway;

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
    #[error(transparent)]
    Home(#[from] home::Error),
    #[error(transparent)]
    Keys(#[from] keys::Error),
    #[error(transparent)]
    Ledger(#[from] ledger::Error),
    #[error(transparent)]
    Fleet(#[from] fleet::Error),
    #[error(transparent)]
    Files(#[from] files::Error),
}
