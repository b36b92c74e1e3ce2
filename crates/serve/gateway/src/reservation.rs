//! The resources that a public gateway reserves before anything slow is done.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use axum::Router;
use axum::http::header::CONNECTION;
use files::Lock;
use home::{Config, RunDir};
use keys::Keyring;
use ledger::Ledger;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::Error;
use crate::failure::Failure;

/// The soft limit on descriptors that we ask for. A stream takes two and a cached prompt one, and
/// many systems start a process with a soft limit of 1,024.
const DESCRIPTORS: u64 = 16 << 10;

/// The port, the lock that allows one gateway for a home, and the home's keys and ledger.
#[derive(Debug)]
pub struct Reservation {
    allows_anonymous: bool,
    pub(crate) keyring: Keyring,
    pub(crate) ledger: Ledger,
    pub(crate) listener: TcpListener,
    pub(crate) dir: PathBuf,
    pub(crate) lock: Lock,
    address: SocketAddr,
}

impl Reservation {
    pub async fn new(home: &Path, config: &Config) -> Result<Self, Error> {
        let address = config.listen;
        let dir = RunDir::root(home)?;
        let lock = Lock::try_acquire(&dir.join("gateway.lock"))?
            .ok_or_else(|| Error::Running(home.into()))?;
        let (ledger, keyring) = (Ledger::open(home)?, Keyring::open(home)?);
        if !address.ip().is_loopback() && keyring.is_empty()? {
            return Err(Error::Exposed(address));
        }
        let refused = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AddrInUse => Error::Busy(address),
            _ => Error::Listen { address, cause },
        };
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        raise_descriptor_limit();
        Ok(Self {
            address: listener.local_addr().map_err(refused)?,
            allows_anonymous: config.allow_anonymous_loopback,
            keyring,
            ledger,
            listener,
            dir,
            lock,
        })
    }

    /// Answers 503 while `work` is done, so that no caller is left hanging by a long set-up.
    pub async fn refuse_during<T>(&self, work: impl Future<Output = T>) -> T {
        let refuse = || async { ([(CONNECTION, "close")], Failure::starting()) };
        let copy = self
            .listener
            .as_fd()
            .try_clone_to_owned()
            .and_then(|fd| TcpListener::from_std(fd.into()));
        let refusing = copy.map(|copy| {
            tokio::spawn(axum::serve(copy, Router::new().fallback(refuse)).into_future())
        });
        let done = work.await;
        refusing.iter().for_each(JoinHandle::abort);
        done
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether a caller on this host needs a key.
    pub fn needs_key(&self) -> Result<bool, Error> {
        let is_excused = self.allows_anonymous && self.address.ip().is_loopback();
        Ok(!is_excused && !self.keyring.is_empty()?)
    }
}

pub fn raise_descriptor_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(DESCRIPTORS, |most| most.min(DESCRIPTORS));
    let current = current.map(|now| now.max(wanted));
    // Failing that, fewer streams fit.
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap_or_default();
}
