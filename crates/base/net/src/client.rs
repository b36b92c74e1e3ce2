//! Requests over TCP and TLS.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use hyper::Request;
use hyper::header::{HeaderValue, USER_AGENT};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::connector::{Connector, Proxy};
use crate::{MAX_BUFFER, Payload, Response};

/// Many servers close an idle connection after 5 s, and a request sent just then would be lost.
const KEEP_ALIVE: Duration = Duration::from_secs(4);

/// A pool of connections, so that a handshake is not part of every request. It follows no redirect.
#[derive(Clone, Debug)]
pub struct Client(legacy::Client<Connector, Payload>);

impl Client {
    pub fn new(proxy: Proxy) -> Self {
        let mut pool = legacy::Client::builder(TokioExecutor::new());
        pool.pool_timer(TokioTimer::new())
            .pool_idle_timeout(KEEP_ALIVE)
            .http1_max_buf_size(MAX_BUFFER);
        Self(pool.build(Connector::new(proxy)))
    }

    /// The error is the root cause.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response, String> {
        self.upload(request.map(Payload::from)).await
    }

    pub(crate) async fn upload(&self, mut request: Request<Payload>) -> Result<Response, String> {
        let agent = HeaderValue::from_static(concat!("nearmetal/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(USER_AGENT, agent);
        let response = self.0.request(request).await;
        response.map_err(|error| {
            let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
            chain.last().map(ToString::to_string).unwrap_or_default()
        })
    }
}
