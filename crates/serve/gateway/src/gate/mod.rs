//! The checks that every request passes first: where it comes from, and who sent it.

pub mod browser;
pub mod request_id;

use std::net::IpAddr;
use std::sync::Arc;

use api::Dialect;
use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use keys::{Anonymous, Caller, Denied};

use crate::connections::Connection;
use crate::failure::{self, Failure};
use crate::state::GatewayState;

/// The starts of the names of headers that a reverse proxy or a tunnel adds.
const FORWARDED: [&str; 6] = [
    "forwarded",
    "x-forwarded-",
    "x-real-ip",
    "via",
    "cf-connecting-ip",
    "true-client-ip",
];

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    /// The owner, on the control socket, which no one else can reach.
    Owner,
    Network {
        from: IpAddr,
        to: Option<IpAddr>,
    },
}

/// Keeps foreign web pages out, and gives errors the shape of the API that was called.
pub async fn check_origin(
    State(state): State<Arc<GatewayState>>,
    Extension(peer): Extension<Peer>,
    request: Request,
    next: Next,
) -> Response {
    let dialect = failure::dialect(request.uri().path(), request.headers());
    let origin = match peer {
        Peer::Owner => Ok(None),
        Peer::Network { to, .. } => browser::check(&state.config, request.headers(), to),
    };
    let origin = match origin {
        Ok(origin) => origin,
        Err(failure) => return failure.respond(dialect),
    };
    let mut response = match origin.as_ref().and_then(|_| browser::preflight(&request)) {
        Some(response) => response,
        None => next.run(request).await,
    };
    if let Some(failure) = response.extensions_mut().remove::<Failure>()
        && dialect != Dialect::OpenAi
    {
        response = failure.respond(dialect);
    }
    browser::allow(response.headers_mut(), origin);
    response
}

/// Puts the [`Caller`] in the request's extensions, and counts the request as open until its answer is sent.
pub async fn identify(
    State(state): State<Arc<GatewayState>>,
    Extension(peer): Extension<Peer>,
    Extension(connection): Extension<Arc<Connection>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let caller = caller(&state, peer, request.headers()).map_err(|denied| match denied {
        Denied::Missing | Denied::Unknown => {
            Failure::new(StatusCode::UNAUTHORIZED, "invalid_api_key", denied)
        }
        _ => Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "keys_unreadable", denied),
    })?;
    let place = state.quotas.of(&caller).enter()?;
    // A shutdown does not wait for one who follows a log.
    let in_flight = (request.method() == Method::POST).then(|| state.shutdown.track());
    let open = (place, connection.occupy(), in_flight);
    request.extensions_mut().insert(caller);
    let hold = move |error| (&open, error).1;
    Ok(next
        .run(request)
        .await
        .map(|body| Body::new(body.map_err(hold))))
}

fn caller(state: &GatewayState, peer: Peer, headers: &HeaderMap) -> Result<Caller, Denied> {
    let (Some(keyring), secret) = (&state.keyring, secret(headers)) else {
        return Ok(Caller::Owner);
    };
    let anonymous = match peer {
        Peer::Owner if secret.is_none() => return Ok(Caller::Owner),
        // Behind a proxy on this host, the whole world is on loopback.
        Peer::Network { from, .. } if from.is_loopback() && !is_forwarded(headers) => {
            match state.config.allow_anonymous_loopback {
                true => Anonymous::Always,
                false => Anonymous::UntilAKeyExists,
            }
        }
        _ => Anonymous::Never,
    };
    keyring.identify(secret, anonymous)
}

fn is_forwarded(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| {
        FORWARDED
            .iter()
            .any(|start| name.as_str().starts_with(start))
    })
}

/// The caller's secret. OpenAI's clients send it as a bearer token and Anthropic's as `x-api-key`. Some
/// send both, with a placeholder in one.
fn secret(headers: &HeaderMap) -> Option<&str> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text(AUTHORIZATION.as_str())
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, secret)| secret);
    let secrets = [bearer, text("x-api-key")].into_iter().flatten();
    secrets
        .map(str::trim)
        .min_by_key(|secret| !secret.starts_with("nm-"))
}
