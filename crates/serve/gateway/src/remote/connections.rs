//! The way to remotes. Connections are kept, so that a handshake is not part of every first token.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use axum::http::{HeaderValue, Request, Response};
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use super::Remote;
use crate::failure::{Dialect, Failure};
use crate::{blocking, http};

const MAX_REQUESTS: usize = 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Many servers close an idle connection after 5 s, and a request sent just then would be lost.
const KEEP_ALIVE: Duration = Duration::from_secs(4);

type Pool<C> = Client<C, Full<Bytes>>;

#[derive(Debug)]
pub struct Connections {
    places: Arc<Semaphore>,
    plain: Pool<HttpConnector>,
    /// Made when it is first needed: it reads the system's root certificates, and there may be none.
    secure: OnceCell<Pool<HttpsConnector<HttpConnector>>>,
}

impl Default for Connections {
    fn default() -> Self {
        Self {
            places: Arc::new(Semaphore::new(MAX_REQUESTS)),
            plain: pool(tcp()),
            secure: OnceCell::new(),
        }
    }
}

impl Connections {
    /// One of the places for requests to remotes.
    pub fn admit(&self) -> Result<OwnedSemaphorePermit, Failure> {
        Arc::clone(&self.places).try_acquire_owned().map_err(|_| {
            let message =
                format!("remotes are answering {MAX_REQUESTS} requests already; try again later");
            Failure::busy(message, Duration::ZERO)
        })
    }

    /// No other header of the caller's is passed on, least of all its key.
    pub async fn send(
        &self,
        remote: &Remote,
        path: &str,
        dialect: Dialect,
        betas: Vec<axum::http::HeaderValue>,
        json: Bytes,
    ) -> Result<Response<Incoming>, String> {
        let mut request = Request::post(format!("{}{path}", remote.url))
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("nearmetal/", env!("CARGO_PKG_VERSION")));
        if let Some(variable) = &remote.key_env {
            request = request.header(AUTHORIZATION, bearer(variable)?);
        }
        if dialect == Dialect::Anthropic {
            request = request.header("anthropic-version", "2023-06-01");
            for beta in betas {
                request = request.header(crate::request::BETA, beta);
            }
        }
        let request = request
            .body(Full::new(json))
            .map_err(|cause| cause.to_string())?;
        let answer = if remote.url.starts_with("https:") {
            let secure = self.secure.get_or_try_init(|| blocking(tls)).await;
            let secure = secure.map_err(|cause| format!("TLS cannot be set up: {cause}"))?;
            secure.request(request)
        } else {
            self.plain.request(request)
        };
        answer.await.map_err(|error| {
            let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
            let cause = chain.last().map(ToString::to_string).unwrap_or_default();
            format!("{cause}; check its URL in `nearmetal remote ls`")
        })
    }
}

fn bearer(variable: &str) -> Result<HeaderValue, String> {
    let key = std::env::var(variable)
        .ok()
        .filter(|key| !key.trim().is_empty());
    let value = key.and_then(|key| HeaderValue::try_from(format!("Bearer {}", key.trim())).ok());
    let mut value = value.ok_or_else(|| {
        format!(
            "{variable} holds no key; set it where the gateway is started, and start that again"
        )
    })?;
    value.set_sensitive(true);
    Ok(value)
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEP_ALIVE));
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp
}

fn tls() -> Result<Pool<HttpsConnector<HttpConnector>>, rustls::Error> {
    // Deprecated for its lack of post-quantum key exchange, but far quicker to build than AWS-LC.
    #[allow(deprecated)]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(crypto)
        .with_safe_default_protocol_versions()?
        .with_platform_verifier()?
        .with_no_client_auth();
    Ok(pool((tcp(), config).into()))
}

fn pool<C: Connect + Clone>(connector: C) -> Pool<C> {
    Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(KEEP_ALIVE)
        .http1_max_buf_size(http::MAX_BUFFER)
        .build(connector)
}
