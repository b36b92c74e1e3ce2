//! Someone else's OpenAI-compatible endpoint.

use std::fmt;
use std::io::Read;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy, RequestBuilder};

use crate::Error;
use crate::completion::{complaint, quote};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A long prompt on a small CPU is silent for minutes.
const STALL_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const MAX_DOCUMENT_BYTES: u64 = 1 << 20;

pub struct Remote {
    /// The base of the API, such as `http://localhost:11434/v1`.
    pub(crate) url: String,
    pub(crate) model: Option<String>,
    key: Option<String>,
    agent: Agent,
}

impl Remote {
    pub fn new(url: &str, model: Option<String>, key: Option<String>) -> Result<Self, Error> {
        let (url, is_local) = base(url)?;
        // Deprecated for its lack of post-quantum key exchange, but far quicker to build than AWS-LC.
        #[allow(deprecated)]
        let crypto = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(crypto));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .user_agent(concat!("nearmetal/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(STALL_TIMEOUT))
            // A redirect would be timed as the server's work.
            .max_redirects(0)
            // Our own sides connect for each request too.
            .max_idle_connections(0)
            .http_status_as_error(false);
        Ok(Self {
            url,
            model,
            key,
            agent: config.build().new_agent(),
        })
    }

    /// Without a name from the user, takes the endpoint's model if it lists just one.
    pub(crate) fn find_model(&mut self) {
        if self.model.is_some() {
            return;
        }
        let request = self.authorize(self.agent.get(format!("{}/models", self.url)));
        let list = request.call().map(document).unwrap_or_default();
        if let Some([only]) = list["data"].as_array().map(Vec::as_slice) {
            self.model = only["id"].as_str().map(String::from);
        }
    }

    /// Passes on the answer's bytes as they come.
    pub(crate) fn stream(
        &self,
        request: &Value,
        mut each: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let url = format!("{}/completions", self.url);
        let response = self
            .authorize(self.agent.post(&url))
            .content_type("application/json")
            .send(request.to_string())
            .map_err(|cause| self.unreachable(&cause))?;
        let status = response.status().as_u16();
        if status != 200 {
            return Err(Error::Status {
                url,
                status,
                message: complaint(&document(response)),
                step: match status {
                    401 | 403 => "name the variable that holds a good key with --key-env",
                    429 | 500.. => "try again when it is well and idle",
                    _ => "check --url and --model",
                },
            });
        }
        let mut body = response.into_body().into_reader();
        let mut buffer = [0; 16 << 10];
        loop {
            match body
                .read(&mut buffer)
                .map_err(|cause| self.unreachable(&cause))?
            {
                0 => return Ok(()),
                count => each(&buffer[..count])?,
            }
        }
    }

    fn authorize<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.key {
            Some(key) => request.header("authorization", format!("Bearer {key}")),
            None => request,
        }
    }

    fn unreachable(&self, cause: &impl ToString) -> Error {
        Error::Unreachable {
            url: self.url.clone(),
            cause: quote(&cause.to_string()),
        }
    }
}

// Not derived, to keep the key out of logs.
impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}

/// Null unless it is JSON.
fn document(response: Response<Body>) -> Value {
    let body = response.into_body().into_reader().take(MAX_DOCUMENT_BYTES);
    serde_json::from_reader(std::io::BufReader::new(body)).unwrap_or_default()
}

/// The API's base from any address that people copy, and whether it is on this machine.
fn base(url: &str) -> Result<(String, bool), Error> {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
    let scheme = scheme.to_ascii_lowercase();
    if !matches!(scheme.as_str(), "http" | "https") {
        return Err(Error::Url("must begin with http:// or https://"));
    }
    let uri = Uri::try_from(format!("{scheme}://{rest}")).unwrap_or_default();
    let authority = uri.authority().ok_or(Error::Url("is not an address"))?;
    // Reports are shared, and hold the address.
    if authority.as_str().contains('@') || uri.query().is_some() {
        return Err(Error::Url(
            "may hold no password or query, as keys go by --key-env",
        ));
    }
    let path = uri.path().trim_end_matches('/');
    let routes = ["/chat/completions", "/completions", "/models"];
    let path = match routes
        .into_iter()
        .find_map(|route| path.strip_suffix(route))
    {
        Some(base) => base,
        None if path.is_empty() => "/v1",
        None => path,
    };
    let host = authority.host().trim_matches(['[', ']']);
    let is_local = host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    Ok((format!("{scheme}://{authority}{path}"), is_local))
}

#[cfg(test)]
mod tests {
    use super::base;

    #[test]
    fn addresses_are_taken_as_people_copy_them() {
        for url in [
            "localhost:1",
            " HTTP://localhost:1/ ",
            "http://localhost:1/v1/",
            "http://localhost:1/v1/completions",
            "http://localhost:1/v1/chat/completions",
        ] {
            assert_eq!(base(url).unwrap(), ("http://localhost:1/v1".into(), true));
        }
        let far = "https://llm.example/api/v2";
        assert_eq!(base(far).unwrap(), (far.into(), false));
        for url in [
            "",
            "ftp://a",
            "http://me:secret@a",
            "http://a/v1?key=secret",
            "a b",
        ] {
            assert!(!base(url).unwrap_err().to_string().contains("secret"));
        }
    }
}
