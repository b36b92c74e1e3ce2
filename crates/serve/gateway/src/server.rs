//! A running gateway: its sockets, and what its routes share.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use axum::middleware::from_fn_with_state;
use axum::serve::{Listener, ListenerExt};
use files::{At, Lock};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use keys::Keyring;
use ledger::Ledger;
use machine::{Fleet, QueuedRequest, Refusal, RunDir, SocketPath, Target};
use monitor::Monitor;
use tokio::net::UnixListener;
use tokio::task::JoinSet;

use crate::gate::{self, Peer};
use crate::request::Intake;
use crate::{CONTROL_SOCKET, Claim, Client, Config, Error, api, control, http, remote};

/// How long a connection may go without a request. Clients give theirs up sooner, so none sends
/// a request just as we close.
const KEEP_ALIVE: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(crate) struct Shared {
    pub home: PathBuf,
    pub config: Config,
    pub fleet: Arc<Fleet>,
    /// The remotes that `serve` was given. The fleet knows its other targets.
    pub named_remotes: Vec<String>,
    pub remotes: remote::Connections,
    pub intake: Intake,
    /// A private gateway has none of these three, or only the ledger.
    pub keyring: Option<Keyring>,
    pub ledger: Option<Ledger>,
    pub monitor: Option<Monitor>,
    /// The targets that `serve` was given have come up.
    pub up: AtomicBool,
}

impl Shared {
    fn private(home: &Path, fleet: Fleet) -> Self {
        Self {
            home: home.into(),
            config: Config::default(),
            fleet: Arc::new(fleet),
            named_remotes: Vec::new(),
            remotes: remote::Connections::default(),
            intake: Intake::default(),
            keyring: None,
            ledger: None,
            monitor: None,
            up: AtomicBool::new(false),
        }
    }
}

impl Drop for Shared {
    /// By now the requests that the gateway's end cut short have been recorded too.
    fn drop(&mut self) {
        self.ledger.iter().for_each(Ledger::flush);
    }
}

/// Serves in the background. Dropping it stops its VMs.
#[derive(Debug)]
pub struct Gateway {
    shared: Arc<Shared>,
    routes: Router,
    listeners: JoinSet<()>,
    dir: PathBuf,
    _place: Place,
}

/// What keeps the control socket's folder ours.
#[derive(Debug)]
enum Place {
    Home { _lock: Lock },
    Private { _dir: RunDir },
}

impl Gateway {
    /// The home's gateway, which other commands find. `remotes` are those that `serve` was given.
    pub fn public(claim: Claim, fleet: Fleet, remotes: Vec<String>) -> Result<Self, Error> {
        fleet.publish(claim.config.pressure_file.clone())?;
        let mut shared = Shared::private(&claim.home, fleet);
        shared.monitor = Some(Monitor::new(
            claim.ledger.clone(),
            Arc::clone(&shared.fleet),
        ));
        shared.config = claim.config;
        shared.named_remotes = remotes;
        shared.keyring = Some(claim.keyring);
        shared.ledger = Some(claim.ledger);
        let mut gateway = Self::new(shared, claim.dir, Place::Home { _lock: claim.lock })?;
        // A token is a small write, and must not wait for the next.
        let listener = claim
            .listener
            .tap_io(|stream| drop(stream.set_nodelay(true)));
        gateway.listen(listener, |stream, from| Peer::Network {
            from: from.ip().to_canonical(),
            to: stream.local_addr().ok().map(|to| to.ip().to_canonical()),
        });
        Ok(gateway)
    }

    /// A gateway with no port and no keys, for one command's own use. It records nothing.
    pub fn private(home: &Path, fleet: Fleet) -> Result<Self, Error> {
        Self::unlisted(Shared::private(home, fleet))
    }

    /// A [private](Self::private) gateway whose requests go into the home's ledger.
    pub fn recorded(home: &Path, fleet: Fleet) -> Result<Self, Error> {
        let mut shared = Shared::private(home, fleet);
        shared.ledger = Some(Ledger::open(home)?);
        Self::unlisted(shared)
    }

    fn unlisted(shared: Shared) -> Result<Self, Error> {
        let dir = RunDir::new(&shared.home)?;
        Self::new(shared, dir.path().into(), Place::Private { _dir: dir })
    }

    fn new(shared: Shared, dir: PathBuf, place: Place) -> Result<Self, Error> {
        // The folder is ours, so a socket in it was left by a gateway that was killed.
        drop(std::fs::remove_file(dir.join(CONTROL_SOCKET)));
        let listener =
            UnixListener::bind(&SocketPath::new(&dir, CONTROL_SOCKET)?).at("listen in", &dir)?;
        let shared = Arc::new(shared);
        let mut gateway = Self {
            routes: routes(&shared),
            shared,
            listeners: JoinSet::new(),
            dir,
            _place: place,
        };
        gateway.listen(listener, |_, _| Peer::Owner);
        Ok(gateway)
    }

    fn listen<L: Listener>(&mut self, mut listener: L, peer: fn(&L::Io, L::Addr) -> Peer) {
        let routes = TowerToHyperService::new(self.routes.clone());
        self.listeners.spawn(async move {
            loop {
                let (stream, address) = listener.accept().await;
                let (peer, routes) = (peer(&stream, address), routes.clone());
                let service = service_fn(move |mut request: Request<Incoming>| {
                    request.extensions_mut().insert(peer);
                    routes.call(request)
                });
                let connection = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(KEEP_ALIVE)
                    .max_buf_size(http::MAX_BUFFER)
                    .serve_connection(TokioIo::new(stream), service);
                tokio::spawn(connection);
            }
        });
    }

    /// Starts the fleet's own targets, all at once, and waits until they serve.
    pub async fn start(&self) -> Result<(), Error> {
        let (given, autostarted) = (
            self.shared.fleet.start_given(),
            self.shared.fleet.autostart(),
        );
        let ready = async |(target, lease): (Target, Result<QueuedRequest, Refusal>)| {
            let ready = async { lease?.vm().ready().await };
            ready.await.map_err(|refusal| Error::Start {
                name: target.name().into(),
                cause: refusal.to_string(),
            })
        };
        for start in given {
            ready(start).await?;
        }
        for start in autostarted {
            // One VM that is broken must not keep all the others down after a reboot.
            if let Err(error) = ready(start).await {
                tracing::warn!("{error}");
            }
        }
        self.shared.up.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub fn client(&self) -> Result<Client, Error> {
        Client::at(&self.dir)
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        drop(std::fs::remove_file(self.dir.join(CONTROL_SOCKET)));
        self.shared.fleet.stop_all();
        self.shared.ledger.iter().for_each(Ledger::flush);
    }
}

fn routes(shared: &Arc<Shared>) -> Router {
    let api = api::routes().merge(control::routes());
    let mut keyed = api.with_state(Arc::clone(shared));
    let mut open = api::health().with_state(Arc::clone(shared));
    if let Some(monitor) = &shared.monitor {
        let mcp = mcp::http(&shared.home, api::with_fallbacks(keyed.clone()));
        keyed = keyed.merge(mcp).merge(monitor.routes());
        open = open.merge(monitor::page());
    }
    let keyed = keyed.route_layer(from_fn_with_state(Arc::clone(shared), gate::identify));
    api::with_fallbacks(keyed.merge(open))
        .layer(from_fn_with_state(Arc::clone(shared), gate::screen))
}
