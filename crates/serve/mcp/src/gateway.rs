//! The connection of one tool call to the gateway.

use std::fmt;
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use axum::http::{HeaderValue, Method, Request, Response};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use keys::Caller;
use serde::de::DeserializeOwned;

pub const TAG: &str = "x-nearmetal-tag";

const UNREACHABLE: &str =
    "no answer came from the gateway; `nearmetal serve` starts it, and `nearmetal ps` checks it";

type Answer = BoxFuture<'static, Result<Response<Bytes>, String>>;

/// A function that sends a request to the gateway. Dropping the future cancels the request.
#[derive(Clone)]
pub struct Transport(Arc<dyn Fn(Request<Bytes>) -> Answer + Send + Sync>);

impl Transport {
    pub fn new<F, E>(send: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Response<Bytes>, E>> + Send + 'static,
        E: ToString,
    {
        Self(Arc::new(move |request| {
            send(request).map_err(|cause| cause.to_string()).boxed()
        }))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transport")
    }
}

/// The gateway, as one caller reaches it. Errors are the gateway's own words, for the tool's caller to read.
#[derive(Clone)]
pub struct GatewayHandle {
    pub transport: Transport,
    pub caller: Caller,
    /// The caller's key. A `Caller` cannot cross a socket, so there the gateway is sent the key itself.
    pub secret: Option<Arc<str>>,
    pub tag: String,
    /// The id of the HTTP request that has the call, if there is one.
    pub request_id: Option<HeaderValue>,
}

impl GatewayHandle {
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, String> {
        let body = self.send(Method::GET, path, Bytes::new()).await?;
        serde_json::from_slice(&body)
            .map_err(|cause| format!("the gateway's answer makes no sense: {cause}"))
    }

    /// Sends a request, and returns the body of a successful answer. `path` is already percent-encoded.
    pub async fn send(&self, method: Method, path: &str, body: Bytes) -> Result<Bytes, String> {
        let mut request = Request::builder()
            .method(method)
            .uri(path)
            .extension(self.caller.clone())
            .header(HOST, "localhost")
            .header(CONTENT_TYPE, "application/json")
            .header(TAG, self.tag.replace(char::is_control, " ").into_bytes());
        if let Some(secret) = &self.secret {
            request = request.header(AUTHORIZATION, format!("Bearer {secret}"));
        }
        if let Some(id) = &self.request_id {
            request = request.header(api::REQUEST_ID, id);
        }
        let request = request.body(body).map_err(|cause| cause.to_string())?;
        let answer = (self.transport.0)(request).await;
        // The transport's errors name the home and its socket.
        let answer = answer.map_err(|cause| match self.caller.is_admin() {
            true => cause,
            false => UNREACHABLE.into(),
        });
        let (head, body) = answer?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let json = serde_json::from_slice(&body).unwrap_or_default();
        Err(api::error_message(&json))
    }
}
