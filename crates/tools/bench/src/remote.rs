//! Someone else's OpenAI-compatible endpoint.

use std::fmt;
use std::net::IpAddr;

use api::Chunks;
use net::Incoming;
use net::http::{Method, Request, Uri};
use serde_json::Value;

use crate::Error;
use crate::completion::quote;

const MAX_DOCUMENT_BYTES: usize = 1 << 20;

pub struct Remote {
    /// The base of the API, such as `http://localhost:11434/v1`.
    pub(crate) url: String,
    pub(crate) model: Option<String>,
    key: Option<String>,
    is_local: bool,
}

impl Remote {
    pub fn new(url: &str, model: Option<String>, key: Option<String>) -> Result<Self, Error> {
        let (url, is_local) = base(url)?;
        Ok(Self {
            url,
            model,
            key,
            is_local,
        })
    }

    /// Without a name from the user, takes the endpoint's model if it lists just one.
    pub(crate) async fn find_model(&mut self) {
        if self.model.is_none()
            && let Ok(response) = self.send(Method::GET, "/models", String::new()).await
            && let Some([only]) = document(response).await["data"]
                .as_array()
                .map(Vec::as_slice)
        {
            self.model = only["id"].as_str().map(String::from);
        }
    }

    pub(crate) async fn stream(&self, request: &Value) -> Result<Chunks<Incoming>, Error> {
        let response = self
            .send(Method::POST, "/completions", request.to_string())
            .await?;
        match response.status().as_u16() {
            200 => Ok(Chunks::new(response.into_body())),
            status => Err(Error::Status {
                url: format!("{}/completions", self.url),
                status,
                message: quote(&api::error_message(&document(response).await)),
                step: match status {
                    401 | 403 => "name the variable that holds a good key with --key-env",
                    429 | 500.. => "try again when it is well and idle",
                    _ => "check --url and --model",
                },
            }),
        }
    }

    async fn send(&self, method: Method, path: &str, json: String) -> Result<net::Response, Error> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url));
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let request = request
            .header("content-type", "application/json")
            .body(json.into());
        let request = request.map_err(|cause| self.unreachable(cause))?;
        // A new connection each time, as our own sides make one for each request too.
        let proxy = if self.is_local {
            net::Proxy::ForTls
        } else {
            net::Proxy::ForAll
        };
        let response = net::Client::new(proxy).send(request).await;
        response.map_err(|cause| self.unreachable(cause))
    }

    fn unreachable(&self, cause: impl ToString) -> Error {
        let (url, cause) = (self.url.clone(), quote(&cause.to_string()));
        Error::Unreachable { url, cause }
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

/// A response's JSON, or else null.
async fn document(response: net::Response) -> Value {
    let body = net::collect(response.into_body(), MAX_DOCUMENT_BYTES).await;
    serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default()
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
    let routes = ["/chat/completions", "/completions", "/models"];
    let path = home::api_base_path(uri.path(), &routes);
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
