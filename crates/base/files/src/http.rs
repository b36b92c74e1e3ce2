//! The HTTP client, and which of its failures deserve another try.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ureq::Agent;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use crate::Error;

pub(crate) type Response = ureq::http::Response<ureq::Body>;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Trusts the system's root certificates, and takes its proxy from the environment.
pub(crate) static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    // Deprecated for its lack of post-quantum key exchange, but far quicker to build than AWS-LC.
    #[allow(deprecated)]
    let crypto = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(crypto))
        .build();
    Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("nearmetal/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(Some(CONNECT_TIMEOUT))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        // Hubs redirect within their own host, which needs the token, and to CDNs, which do not.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .http_status_as_error(false)
        .build()
        .new_agent()
});

/// How one attempt failed.
#[derive(Debug)]
pub(crate) enum Failure {
    Transient(Error),
    /// The server has said when to come back.
    Later(Error, Duration),
    Final(Error),
}

impl Failure {
    pub(crate) fn of_status(url: &str, response: &Response) -> Self {
        let (url, status) = (url.to_owned(), response.status().as_u16());
        let error = Error::Status { url, status };
        match (status, asked_wait(response)) {
            (429 | 500.., Some(wait)) => Self::Later(error, wait),
            (408 | 429 | 500.., _) => Self::Transient(error),
            _ => Self::Final(error),
        }
    }

    pub(crate) fn of_request(url: &str, cause: ureq::Error) -> Self {
        match cause {
            // This is how a refused certificate arrives.
            ureq::Error::Io(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                Self::Final(network(url, cause))
            }
            ureq::Error::Io(cause) => Self::broken(url, cause),
            ureq::Error::Timeout(_) | ureq::Error::ConnectionFailed => Self::broken(url, cause),
            _ => Self::Final(network(url, cause)),
        }
    }

    /// The connection broke or stalled.
    pub(crate) fn broken(url: &str, cause: impl ToString) -> Self {
        Self::Transient(network(url, cause))
    }
}

/// From the hub's `RateLimit: "api";r=0;t=55`, or else from `Retry-After`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let reset = header("ratelimit").and_then(|limit| Some(limit.split_once("r=0;t=")?.1));
    let seconds = reset.or(header("retry-after"))?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

fn network(url: &str, cause: impl ToString) -> Error {
    Error::Network {
        url: url.to_owned(),
        cause: cause.to_string(),
    }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The offset at which the body of a 206 response begins.
pub(crate) fn range_start(response: &Response) -> Option<u64> {
    let range = header(response, "content-range")?.strip_prefix("bytes ")?;
    range.split_once('-')?.0.parse().ok()
}

/// The address in a `Link: <…>; rel="next"` header.
pub(crate) fn next_page(response: &Response) -> Option<String> {
    header(response, "link")?.split('<').find_map(|link| {
        let (url, parameters) = link.split_once('>')?;
        parameters.contains("rel=\"next\"").then(|| url.to_owned())
    })
}
