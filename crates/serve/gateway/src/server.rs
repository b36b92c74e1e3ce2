//! A running gateway, and its sockets.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use api::{CONTROL_SOCKET, Client};
use axum::Router;
use axum::extract::State;
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use axum::middleware::{from_fn, from_fn_with_state, map_response_with_state};
use axum::response::Response;
use axum::serve::{Listener, ListenerExt};
use files::{At, Lock};
use fleet::Fleet;
use home::{Config, Home, RunDir, SocketPath};
use ledger::{Ledger, Location};
use monitor::Monitor;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::gate::{self, Peer};
use crate::reservation::raise_descriptor_limit;
use crate::state::GatewayState;
use crate::{Error, Reservation, connections, control, health, routes};

/// At a shutdown, a ledger that still lacks requests after this long counts as unreachable.
const LEDGER_TIMEOUT: Duration = Duration::from_secs(1);
const LEDGER_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A process's gateway, in front of its fleet. It serves in the background, and dropping it stops the VMs.
#[derive(Debug)]
pub struct Gateway {
    state: Arc<GatewayState>,
    client: Client,
    router: Router,
    listeners: JoinSet<()>,
    /// The folder of the control socket, and what keeps that ours: the home's lock, or a private folder.
    dir: PathBuf,
    _owned: (Option<Lock>, Option<RunDir>),
}

impl Gateway {
    /// The home's gateway, which other commands find.
    pub fn public(reservation: Reservation, fleet: Arc<Fleet>) -> Result<Self, Error> {
        let Reservation {
            keyring,
            ledger,
            listener,
            dir,
            lock,
            ..
        } = reservation;
        let mut state = GatewayState::new(Arc::clone(&fleet), Some(ledger.clone()));
        state.config = fleet.config.clone();
        fleet.watch_revocations(keyring.clone());
        state.keyring = Some(keyring);
        state.monitor = Some(Monitor::new(ledger, fleet));
        let mut gateway = Self::new(state, dir, (Some(lock), None))?;
        // A token is a small write, and must not wait for the next.
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        gateway.listen(listener, |stream, from| Peer::Network {
            from: from.ip().to_canonical(),
            to: stream.local_addr().ok().map(|to| to.ip().to_canonical()),
        });
        Ok(gateway)
    }

    /// A gateway with no port and no keys, and an empty fleet, for one command's own use. Its requests
    /// go into the home's ledger if it `records`.
    pub fn private(home: &Home, records: bool) -> Result<Self, Error> {
        raise_descriptor_limit();
        let fleet = Fleet::private(home.clone(), Config::load(home)?);
        let open = || Ledger::open(&Location::configured(&home.dir, fleet.config.ledger_url())?);
        let ledger = records.then(open).transpose()?;
        let dir = RunDir::new(&home.dir)?;
        let state = GatewayState::new(fleet, ledger);
        Self::new(state, dir.path().into(), (None, Some(dir)))
    }

    fn new(
        state: GatewayState,
        dir: PathBuf,
        owned: (Option<Lock>, Option<RunDir>),
    ) -> Result<Self, Error> {
        // The folder is ours, so a socket in it was left by a gateway that was killed.
        drop(std::fs::remove_file(dir.join(CONTROL_SOCKET)));
        let listener =
            UnixListener::bind(&SocketPath::new(&dir, CONTROL_SOCKET)?).at("listen in", &dir)?;
        let state = Arc::new(state);
        let mut gateway = Self {
            router: router(&state),
            client: Client::at(&dir)?,
            state,
            listeners: JoinSet::new(),
            dir,
            _owned: owned,
        };
        gateway.listen(listener, |_, _| Peer::Owner);
        Ok(gateway)
    }

    fn listen<L: Listener>(&mut self, listener: L, peer: fn(&L::Io, L::Addr) -> Peer) {
        self.listeners
            .spawn(connections::serve(listener, self.router.clone(), peer));
    }

    /// Starts the VMs that come up with the gateway, and then reports itself healthy.
    pub async fn start(&self) -> Result<(), Error> {
        let fleet = Arc::clone(&self.state.fleet);
        if let Err(error) = vmm::blocking(move || fleet.drop_revoked_prompts()).await {
            tracing::warn!("{error}");
        }
        self.state.fleet.start_given().await?;
        self.state.is_up.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Refuses new requests after `shutdown_delay`, and lets the others finish until the grace time is
    /// over, or `hurry` ends. Those that are left get an error.
    pub async fn drain(&self, hurry: impl Future) {
        let (shutdown, grace) = (&self.state.shutdown, self.state.config.shutdown_grace);
        let delay = self.state.config.shutdown_delay;
        if !delay.is_zero() {
            let delay = humantime::format_duration(delay);
            tracing::info!("Shutting down in {delay}, or at another Ctrl-C or SIGTERM");
        } else if !shutdown.is_idle() {
            let grace = humantime::format_duration(grace);
            tracing::info!(
                "Requests have {grace} to finish; another Ctrl-C or SIGTERM ends them now"
            );
        }
        let deadline = timeout(delay.saturating_add(grace), hurry);
        shutdown.drain(delay, deadline).await;
    }

    /// Closes the connections, saves the prompts that are in memory, and waits for the ledger.
    pub async fn close(mut self) {
        self.listeners.abort_all();
        self.state.fleet.save_prompts().await;
        if let Some(ledger) = &self.state.ledger {
            self.wait_for_ledger(ledger).await;
        }
    }

    /// If the ledger is unreachable, stops the VMs and waits up to `ledger_grace` for it to take the last
    /// requests. Until then they are only in the home, which in a pod is deleted with the pod.
    async fn wait_for_ledger(&self, ledger: &Ledger) {
        let written = || async {
            while ledger.health().waiting > 0 {
                sleep(LEDGER_POLL_INTERVAL).await;
            }
        };
        let grace = self.state.config.ledger_grace;
        if grace.is_zero() || timeout(LEDGER_TIMEOUT, written()).await.is_ok() {
            return;
        }
        let fleet = Arc::clone(&self.state.fleet);
        vmm::blocking(move || fleet.shut_down()).await;
        tracing::warn!(
            "{} requests wait for the ledger, for up to {}; another Ctrl-C or SIGTERM ends that",
            ledger.health().waiting,
            humantime::format_duration(grace)
        );
        drop(timeout(grace, written()).await);
    }

    pub fn fleet(&self) -> &Arc<Fleet> {
        &self.state.fleet
    }

    pub fn client(&self) -> &Client {
        &self.client
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        drop(std::fs::remove_file(self.dir.join(CONTROL_SOCKET)));
        self.state.fleet.shut_down();
        self.state.ledger.iter().for_each(Ledger::close);
    }
}

fn router(state: &Arc<GatewayState>) -> Router {
    let api = routes::keyed().merge(control::routes());
    let mut keyed = api.with_state(Arc::clone(state));
    let mut open = health::routes().with_state(Arc::clone(state));
    if let (Some(monitor), Some(ledger)) = (&state.monitor, &state.ledger) {
        let for_tools = routes::with_fallbacks(keyed.clone());
        let mcp = mcp::http(ledger.location(), for_tools);
        keyed = keyed.merge(mcp).merge(monitor.routes());
        open = open.merge(monitor::page());
    }
    let keyed = keyed.route_layer(from_fn_with_state(Arc::clone(state), gate::identify));
    routes::with_fallbacks(keyed.merge(open))
        .layer(from_fn_with_state(Arc::clone(state), gate::check_origin))
        .layer(from_fn(gate::request_id::assign))
        .layer(map_response_with_state(Arc::clone(state), close_if_leaving))
}

/// Has the client open a new connection for its next request, which a load balancer sends elsewhere.
async fn close_if_leaving(
    State(state): State<Arc<GatewayState>>,
    mut answer: Response,
) -> Response {
    if state.shutdown.has_begun() {
        let close = HeaderValue::from_static("close");
        answer.headers_mut().insert(CONNECTION, close);
    }
    answer
}
