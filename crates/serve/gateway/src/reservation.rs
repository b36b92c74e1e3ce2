//! The resources that a public gateway reserves before anything slow is done.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;

use axum::http::header::CONNECTION;
use axum::middleware::map_response;
use axum::response::Response;
use axum::serve::Listener;
use files::Lock;
use home::{Config, RunDir};
use keys::Keyring;
use ledger::{Ledger, Location};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;

use crate::connections::{Connection, serve_one};
use crate::failure::Failure;
use crate::{Error, health};

/// The soft limit on descriptors that we ask for. A stream takes two and a cached prompt one, and
/// many systems start a process with a soft limit of 1,024.
const DESCRIPTORS: u64 = 16 << 10;

/// The port, the lock that allows one gateway for a home, and the home's keys and ledger.
#[derive(Debug)]
pub struct Reservation {
    allows_anonymous: bool,
    pub(crate) keyring: Arc<Keyring>,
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
        let location = Location::configured(home, config.ledger_url())?;
        let its_home = home.to_owned();
        let (ledger, keyring) = vmm::blocking(move || open(&its_home, &location)).await?;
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
    pub async fn refuse_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let refuse = || async { Failure::starting() };
        let close_after = |response: Response| async { ([(CONNECTION, "close")], response) };
        let router = health::liveness().fallback(refuse);
        let (router, mut work) = (router.layer(map_response(close_after)), pin!(work));
        loop {
            let (stream, _) = tokio::select! {
                done = &mut work => return done,
                accepted = Listener::accept(&mut self.listener) => accepted,
            };
            // The task outlives `work`, so that a caller that has been accepted gets its answer.
            tokio::spawn(serve_one(stream, router.clone(), (), Connection::new()));
        }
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

/// Opens the ledger and the keys. It blocks while a ledger that hosts share is first read.
fn open(home: &Path, location: &Location) -> Result<(Ledger, Arc<Keyring>), Error> {
    let ledger = Ledger::open(location)?;
    ledger.first_attempt()?;
    let keyring = Keyring::with_ledger(home, &ledger)?;
    Ok((ledger, keyring))
}

pub fn raise_descriptor_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(DESCRIPTORS, |most| most.min(DESCRIPTORS));
    let current = current.map(|now| now.max(wanted));
    // Failing that, fewer streams fit.
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap_or_default();
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn a_large_upload_during_the_start_gets_its_refusal() {
        let home = tempfile::tempdir().unwrap();
        let config = Config {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            ..Config::default()
        };
        let mut reservation = Reservation::new(home.path(), &config).await.unwrap();
        let (address, body) = (reservation.address(), vec![b' '; 32 << 20]);
        let head = format!(
            "POST /v1/completions HTTP/1.1\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        let upload = async {
            let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
            stream.write_all(head.as_bytes()).await?;
            stream.write_all(&body).await?;
            stream.read_to_string(&mut answer).await?;
            io::Result::Ok(answer)
        };
        let answer = reservation.refuse_during(upload).await.unwrap();
        assert!(answer.starts_with("HTTP/1.1 503"), "{answer}");
        assert!(answer.contains("still starting"), "{answer}");
    }
}
