//! Requests to one URL, for code that blocks. They fail when the server stalls, and follow redirects.

use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{Method, Request};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::head::header;
use crate::{Client, Error, Failure, Payload, Proxy, Response, block_on};

const MAX_REDIRECTS: u32 = 10;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How often an upload's progress is reported.
const TICK: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Call {
    /// The address for requests, which may hold a user and a password.
    address: String,
    /// The address for messages.
    pub(crate) url: String,
    authorization: Option<String>,
    headers: Vec<(&'static str, String)>,
    proxy: Proxy,
    stall_timeout: Duration,
    follows_redirects: bool,
}

impl Call {
    pub fn new(url: impl Into<String>) -> Self {
        let address = url.into();
        Self {
            url: without_credentials(&address),
            address,
            authorization: None,
            headers: Vec::new(),
            proxy: Proxy::ForAll,
            stall_timeout: STALL_TIMEOUT,
            follows_redirects: true,
        }
    }

    /// The `Authorization` for the URL's host and port. No other server sees it, whatever the redirects.
    pub fn authorization(mut self, value: Option<String>) -> Self {
        self.authorization = value;
        self
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn proxy(mut self, proxy: Proxy) -> Self {
        self.proxy = proxy;
        self
    }

    /// How long the server may be silent before a request fails. A minute unless set.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = timeout;
        self
    }

    /// Makes a redirect an answer like any other.
    pub fn without_redirects(mut self) -> Self {
        self.follows_redirects = false;
        self
    }

    /// Sends a request that has no body.
    pub fn send(&self, method: Method) -> Result<Response, Failure> {
        self.upload(method, &Payload::default(), &mut |_| {})
    }

    /// Sends a request, and reports how many bytes of its body have left.
    pub fn upload(
        &self,
        method: Method,
        payload: &Payload,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Response, Failure> {
        let first = Url::parse(&self.address).map_err(|cause| self.network(cause))?;
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            if !matches!(url.scheme(), "http" | "https") {
                return Err(self.network("it leads to no http or https address").into());
            }
            if !method.is_safe() && ![first.scheme(), "https"].contains(&url.scheme()) {
                return Err(self
                    .network("it redirects to a server that has no TLS")
                    .into());
            }
            let mut request = Request::builder().method(&method).uri(url.as_str());
            for (name, value) in &self.headers {
                request = request.header(*name, value);
            }
            // Hubs redirect within their own host, which needs the token, and to CDNs, which do not.
            let is_trusted = is_same_server(&first, &url);
            if let Some(credentials) = self.credentials(&first).filter(|_| is_trusted) {
                request = request.header("authorization", credentials);
            }
            if !method.is_safe() {
                request = request.header("content-length", payload.size());
            }
            let request = request.body(payload.clone());
            let mut response = self.exchange(request.map_err(|it| self.network(it))?, progress)?;
            let is_redirect = response.status().is_redirection() && self.follows_redirects;
            let Some(location) = header(&response, "location").filter(|_| is_redirect) else {
                response.extensions_mut().insert(url);
                return Ok(response);
            };
            url = url.join(location).map_err(|cause| self.network(cause))?;
        }
        Err(self.network("it redirects without end").into())
    }

    /// Reads a response's whole body, of at most `limit` bytes.
    pub fn read(&self, response: &mut Response, limit: u64) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.next_chunk(response)? {
            bytes.extend_from_slice(&chunk);
            self.check_size(bytes.len() as u64, limit)?;
        }
        Ok(bytes)
    }

    pub(crate) fn check_size(&self, bytes: u64, limit: u64) -> Result<(), Error> {
        let url = || self.url.clone();
        match bytes > limit {
            true => Err(Error::TooLarge { url: url(), limit }),
            false => Ok(()),
        }
    }

    pub(crate) fn next_chunk(&self, response: &mut Response) -> Result<Option<Bytes>, Failure> {
        let next = async { tokio::time::timeout(self.stall_timeout, response.frame()).await };
        let frame = self.outcome(block_on(next).ok().map(Option::transpose))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    fn exchange(
        &self,
        request: Request<Payload>,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Response, Failure> {
        static FOR_ALL: LazyLock<Client> = LazyLock::new(|| Client::new(Proxy::ForAll));
        static FOR_TLS: LazyLock<Client> = LazyLock::new(|| Client::new(Proxy::ForTls));
        let client = match self.proxy {
            Proxy::ForAll => &FOR_ALL,
            Proxy::ForTls => &FOR_TLS,
        };
        let (head, mut payload) = request.into_parts();
        let sent = payload.count_sent();
        self.outcome(block_on(async {
            let mut response = std::pin::pin!(client.upload(Request::from_parts(head, payload)));
            let (mut reported, mut since) = (0, Instant::now());
            while since.elapsed() < self.stall_timeout {
                if let Ok(response) = tokio::time::timeout(TICK, &mut response).await {
                    return Some(response);
                }
                if sent() > reported {
                    (reported, since) = (sent(), Instant::now());
                    progress(reported);
                }
            }
            None
        }))
    }

    /// The result of a step, which is `None` if the step has stalled.
    fn outcome<T, E: ToString>(&self, step: Option<Result<T, E>>) -> Result<T, Failure> {
        let error = match step {
            Some(Ok(done)) => return Ok(done),
            Some(Err(cause)) if cause.to_string().contains("certificate") => {
                return Err(self.network(cause).into());
            }
            Some(Err(cause)) => self.network(cause),
            None => self.network("the server has stopped sending"),
        };
        Err(Failure::Transient(error, Duration::ZERO))
    }

    /// The authorization that was set, or else the user and password that a mirror's address may hold.
    fn credentials(&self, url: &Url) -> Option<String> {
        self.authorization.clone().or_else(|| {
            let user = Some(url.username()).filter(|user| !user.is_empty())?;
            let pair = format!("{user}:{}", url.password().unwrap_or_default());
            Some(basic(Vec::from_iter(percent_decode_str(&pair))))
        })
    }

    fn network(&self, cause: impl ToString) -> Error {
        let (url, cause) = (self.url.clone(), cause.to_string());
        Error::Network { url, cause }
    }
}

// Not derived, to keep the authorization out of logs.
impl fmt::Debug for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Call")
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}

/// The address that a [`Call`] has had this response from, after its redirects.
pub fn answered_by(response: &Response) -> &Url {
    let url = response.extensions().get();
    url.expect("a call notes it in each response")
}

/// The `Authorization` for `USER:PASSWORD`.
pub fn basic(pair: impl AsRef<[u8]>) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(pair))
}

/// The address without its `USER:PASSWORD@`, fit to print.
pub fn without_credentials(address: &str) -> String {
    let start = address.find("://").map_or(0, |index| index + "://".len());
    let (scheme, rest) = address.split_at(start);
    let authority = rest.split('/').next().unwrap_or_default();
    let host = authority.rfind('@').map_or(0, |index| index + 1);
    format!("{scheme}{}", &rest[host..])
}

/// Whether `next` has the host and port of `first`, and no less encryption.
pub fn is_same_server(first: &Url, next: &Url) -> bool {
    // `port` is `None` for a scheme's default, so a move from 80 to 443 passes.
    (next.host(), next.port()) == (first.host(), first.port())
        && [first.scheme(), "https"].contains(&next.scheme())
}
