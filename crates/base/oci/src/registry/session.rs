//! Requests to one repository, with whatever authorization the registry asks for.

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::net::IpAddr;

use net::http::Method;
use net::{Call, Failure, Proxy, Response, Url, header, retry};
use oci_spec::distribution::Reference;
use serde_json::Value;

use super::auth::{self, Challenge};
use super::credentials::Credentials;
use crate::Error;
use crate::source::damaged;

/// The most that is read of an error, or of a token server's answer.
const MAX_ANSWER_BYTES: u64 = 1 << 20;

pub type Attempt<T> = Result<T, Failure<Error>>;

pub struct Session {
    /// The whole reference.
    name: String,
    host: String,
    repository: String,
    /// `/v2/REPOSITORY/` on the registry.
    base: Url,
    /// What a token must grant.
    scopes: RefCell<Vec<String>>,
    /// Looked up only once the registry asks, as a helper may prompt the user.
    credentials: OnceCell<Credentials>,
    authorization: RefCell<Option<String>>,
}

impl Session {
    pub fn open(reference: &Reference, plain_http: bool, actions: &str) -> Result<Self, Error> {
        let (host, repository) = (reference.registry(), reference.repository());
        let base = |scheme: &str| {
            let server = match host {
                "docker.io" => "registry-1.docker.io",
                other => other,
            };
            let parsed = Url::parse(&format!("{scheme}://{server}/v2/{repository}/"));
            parsed.map_err(|cause| Error::Reference {
                text: reference.whole(),
                cause: cause.to_string(),
            })
        };
        let mut session = Self {
            name: reference.whole(),
            host: host.into(),
            repository: repository.into(),
            base: base("http")?,
            scopes: vec![format!("repository:{repository}:{actions}")].into(),
            credentials: OnceCell::new(),
            authorization: RefCell::default(),
        };
        if !plain_http && (!is_loopback(&session.base) || session.wants_tls()?) {
            session.base = base("https")?;
        }
        Ok(session)
    }

    /// A server that has TLS answers a request without it with status 400.
    fn wants_tls(&self) -> Result<bool, Error> {
        let call = self.call(&self.url("/v2/")).without_redirects();
        let ask = || call.send(Method::GET).map_err(|it| self.failure(it));
        Ok(retry(ask, || 0)?.status() == 400)
    }

    /// The address of a path in the repository.
    pub fn url(&self, path: &str) -> Url {
        self.base.join(path).expect("names and digests are ASCII")
    }

    pub fn is_registry(&self, url: &Url) -> bool {
        net::is_same_server(&self.base, url)
    }

    /// The address at which an upload goes on.
    pub fn location(&self, response: &Response) -> Result<Url, Error> {
        let join = |location| net::answered_by(response).join(location).ok();
        let url = header(response, "location").and_then(join);
        let url = url.ok_or_else(|| self.broken("it gives no address to upload to"))?;
        self.check_tls(&url, "its address for uploads")
            .map(|()| url)
    }

    /// Fails if the registry has TLS, and `url` has none.
    pub fn check_tls(&self, url: &Url, what: &str) -> Result<(), Error> {
        match [self.base.scheme(), "https"].contains(&url.scheme()) {
            true => Ok(()),
            false => Err(self.broken(&format!("{what} has no TLS"))),
        }
    }

    /// A call with the current authorization, unless `url` is on another server.
    pub fn call(&self, url: &Url) -> Call {
        let authorization = self.authorization.borrow().clone();
        let authorization = authorization.filter(|_| self.is_registry(url));
        let call = Call::new(url.as_str()).proxy(Proxy::ForTls);
        call.authorization(authorization)
    }

    /// Has the next token grant reading another repository too.
    pub fn also_pull(&self, repository: &str) {
        let scope = format!("repository:{repository}:pull");
        if !self.scopes.borrow().contains(&scope) {
            self.scopes.borrow_mut().push(scope);
            self.authorization.take();
        }
    }

    /// Sends a request that has no body.
    pub fn ask(&self, method: Method, url: &Url) -> Attempt<Response> {
        self.send(url, |call| call.send(method.clone()))
    }

    /// Has `send` make a request, and again with a new authorization if that is refused.
    pub fn send(
        &self,
        url: &Url,
        mut send: impl FnMut(Call) -> Result<Response, Failure>,
    ) -> Attempt<Response> {
        let mut send = || send(self.call(url)).map_err(|it| self.failure(it));
        let response = send()?;
        // A server that the registry leads to must not say where the password goes.
        let is_registry = self.is_registry(net::answered_by(&response));
        let challenge = header(&response, "www-authenticate").and_then(Challenge::parse);
        let Some(challenge) = challenge.filter(|_| response.status() == 401 && is_registry) else {
            return Ok(response);
        };
        drop(response);
        self.authorization.replace(self.answer(challenge)?);
        send()
    }

    fn answer(&self, challenge: Challenge) -> Attempt<Option<String>> {
        let credentials = match self.credentials.get() {
            Some(credentials) => credentials,
            None => {
                let found = Credentials::find(&self.host)?;
                self.credentials.get_or_init(|| found)
            }
        };
        let Challenge::Bearer { realm, service } = challenge else {
            return Ok(credentials.basic());
        };
        self.check_tls(&realm, "its token server")?;
        let scopes = self.scopes.borrow();
        let (method, call, payload) =
            auth::token_request(realm, service.as_deref(), &scopes, credentials);
        let response = call.upload(method, &payload, &mut |_| {});
        let mut response = self.expect(response.map_err(|it| self.failure(it))?, &[200])?;
        let answer = call.read(&mut response, MAX_ANSWER_BYTES);
        let token = auth::bearer(&answer.map_err(|it| self.failure(it))?);
        Ok(Some(token.ok_or_else(|| {
            self.broken("its token server gave no token")
        })?))
    }

    /// The response if it has one of these statuses, and otherwise its error.
    pub fn expect(&self, mut response: Response, statuses: &[u16]) -> Attempt<Response> {
        let status = response.status();
        if statuses.contains(&status.as_u16()) {
            return Ok(response);
        }
        let body = self.call(&self.base).read(&mut response, MAX_ANSWER_BYTES);
        let body: Value = serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default();
        let message = body.pointer("/errors/0/message").and_then(Value::as_str);
        let cause = message.or(status.canonical_reason()).unwrap_or_default();
        Err(Failure::by_status(
            self.refusal(status.as_u16(), cause),
            &response,
        ))
    }

    fn refusal(&self, status: u16, cause: &str) -> Error {
        let (host, cause) = (self.host.clone(), cause.to_owned());
        match (status, self.credentials.get()) {
            (401 | 403, Some(credentials)) => Error::Denied {
                cause: format!(
                    "{cause}, and {}; run `docker login {host}`",
                    credentials.explain()
                ),
                repository: self.repository.clone(),
                host,
            },
            _ => Error::Status {
                host,
                status,
                cause,
            },
        }
    }

    /// The error for an answer that the specification does not allow.
    pub fn broken(&self, cause: &str) -> Error {
        let (host, cause) = (self.host.clone(), cause.into());
        Error::Protocol { host, cause }
    }

    pub fn failure(&self, failure: Failure) -> Failure<Error> {
        failure.map(|error| self.error(error))
    }

    /// Leaves the address out, as it may have a signature in it.
    pub fn error(&self, error: net::Error) -> Error {
        match error {
            net::Error::Files(error) => error.into(),
            net::Error::Status { status, .. } => self.refusal(status, "it does not give the blob"),
            net::Error::Network { cause, .. } => Error::Unreachable {
                host: self.host.clone(),
                // What rustls makes of an answer in plain HTTP.
                hint: match cause.contains("InvalidContentType") {
                    true => ". If it has no TLS, give --plain-http",
                    false => "",
                },
                cause,
            },
            net::Error::TooLarge { limit, .. } => {
                let cause = format!("it sent more than the {limit} bytes that were due");
                Error::refused(&self.name, cause)
            }
            net::Error::Hash {
                expected, found, ..
            } => damaged(&self.name, &format!("sha256:{expected}"), &found),
        }
    }
}

// Not derived, to keep the authorization out of logs.
impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.name.fmt(formatter)
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
}
