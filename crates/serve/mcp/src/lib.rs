//! nearmetal as a Model Context Protocol server.
//!
//! A tool does its work by a request to the gateway, as its caller. So it is held to that caller's
//! limits and targets, and is in the ledger, like any other request.

#![forbid(unsafe_code)]

mod gateway;
mod server;
mod tools;

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::http::{Request, Response};
use bytes::Bytes;
use keys::Keyring;
use ledger::Location;
use rmcp::ServiceExt as _;
use rmcp::service::ServerInitializeError;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use tower::ServiceExt as _;

pub use gateway::Transport;
use server::{Auth, Server};
pub use tools::Pull;

const MAX_ANSWER_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the MCP session failed: {0}; this command is for an MCP client to start")]
    Session(String),
    #[error(transparent)]
    Keys(#[from] keys::Error),
}

/// The route `/mcp`, for requests that have a [`keys::Caller`] among their extensions. Tools call
/// `gateway`, and pass the caller on in the same way.
pub fn http(ledger: &Location, gateway: Router) -> Router {
    let transport = Transport::new(move |request: Request<Bytes>| {
        let answer = gateway.clone().oneshot(request.map(Body::from));
        async move {
            let Ok(answer) = answer.await;
            let (head, body) = answer.into_parts();
            let body = axum::body::to_bytes(body, MAX_ANSWER_BYTES).await;
            body.map(|body| Response::from_parts(head, body))
        }
    });
    let server = Server {
        ledger: ledger.clone(),
        auth: Auth::Http,
        transport,
        verbose: false,
    };
    // With no sessions, each call stands on its own key, and a restart breaks no client.
    // The gateway has checked `Host` and `Origin` against the user's settings.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .disable_allowed_hosts();
    let sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(server.clone()), sessions, config);
    Router::new().route_service("/mcp", service)
}

/// A server for the program that started this one.
#[derive(Debug)]
pub struct Stdio {
    pub home: PathBuf,
    pub ledger: Location,
    /// The transport to the gateway's own socket.
    pub transport: Transport,
    /// The key to act as, in place of the home's owner.
    pub secret: Option<String>,
    pub pull: Pull,
    /// Whether to log each call on stderr.
    pub verbose: bool,
}

impl Stdio {
    /// Serves until stdin ends.
    pub async fn serve(self) -> Result<(), Error> {
        let auth = match self.secret {
            Some(secret) => Auth::Key {
                keyring: Keyring::open(&self.home)?.into(),
                secret: secret.trim().into(),
            },
            None => Auth::Owner(self.pull),
        };
        let server = Server {
            ledger: self.ledger,
            auth,
            transport: self.transport,
            verbose: self.verbose,
        };
        match server.serve(rmcp::transport::stdio()).await {
            Ok(session) => session.waiting().await.map(drop).map_err(session_error),
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(cause) => Err(session_error(cause)),
        }
    }
}

fn session_error(cause: impl ToString) -> Error {
    Error::Session(cause.to_string())
}
