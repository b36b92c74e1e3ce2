//! How commands talk to a gateway, through its control socket.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use files::At;
use fleet::{Fleet, Outcome, Phase, Status, VmCommand};
use home::{Config, Home, RunDir, SocketPath};
use http_body_util::BodyExt;
use hyper::{Method, Request, Response, StatusCode};
use net::Incoming;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::UnixStream;

use crate::{ChatRequest, Chunks, error_message};

pub const CONTROL_SOCKET: &str = "gateway.sock";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the gateway is not running, or is still being set up; start it with `nearmetal serve`"
    )]
    NotRunning,
    #[error("the connection to the gateway failed: {0}")]
    Connection(String),
    /// The gateway has refused, and this is its message.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error(transparent)]
    Fleet(#[from] fleet::Error),
}

/// Changes a named VM: through the gateway if that is running, as it may be serving the VM.
pub async fn execute(home: Home, name: &str, command: VmCommand) -> Result<Outcome, Error> {
    if let Some(client) = Client::if_running(&home).await? {
        let path = format!("/control/orders/{}", encode(name));
        let body = serde_json::to_vec(&command).map_err(broken)?;
        return decode(client.call(Method::POST, &path, body.into()).await?).await;
    }
    let (fleet, name) = (Fleet::private(home, Config::default()), name.to_owned());
    Ok(vmm::blocking(move || fleet.execute(&name, command)).await?)
}

#[derive(Clone, Debug)]
pub struct Client(Arc<SocketPath>);

impl Client {
    /// A client of the gateway whose socket is in `dir`.
    pub fn at(dir: &Path) -> Result<Self, files::Error> {
        Ok(Self(SocketPath::new(dir, CONTROL_SOCKET)?.into()))
    }

    /// A client of the home's gateway, if that is running.
    pub async fn if_running(home: &Home) -> Result<Option<Self>, Error> {
        // Nothing is created, as commands that free a full disk ask too.
        let dir = RunDir::root_path(&home.dir);
        if !dir.try_exists().at("read", &dir)? {
            return Ok(None);
        }
        let client = Self::at(&dir)?;
        Ok(client.connect().await.ok().map(|_| client))
    }

    pub async fn find(home: &Home) -> Result<Self, Error> {
        Self::if_running(home).await?.ok_or(Error::NotRunning)
    }

    /// The rows of `ps`.
    pub async fn vms(&self) -> Result<Vec<Status>, Error> {
        self.get("/control/vms").await
    }

    /// The target that requests go to when they name none.
    pub async fn default_target(&self) -> Result<Option<String>, Error> {
        self.get("/control/default").await
    }

    /// The sign that the host is short of memory, if it is.
    pub async fn pressure(&self) -> Result<Option<String>, Error> {
        self.get("/control/pressure").await
    }

    /// Fails if the gateway runs the stored model `model`, or was started with it.
    pub async fn check_unused(&self, model: &str) -> Result<(), Error> {
        let in_use = |vm, remedy| {
            Err(fleet::Error::ModelInUse {
                vm,
                model: model.into(),
                remedy,
            }
            .into())
        };
        let given: Vec<(String, String)> = self.get("/control/named").await?;
        if let Some((vm, _)) = given.into_iter().find(|(_, other)| other == model) {
            return in_use(
                vm,
                "`nearmetal serve` was started with it, so end that first".into(),
            );
        }
        let runs_it =
            |vm: &Status| vm.model == model && matches!(vm.phase, Phase::Starting | Phase::Running);
        match self.vms().await?.into_iter().find(runs_it) {
            Some(Status { name, .. }) => {
                in_use(name.clone(), format!("run `nearmetal stop {name}` first"))
            }
            None => Ok(()),
        }
    }

    pub async fn knows(&self, target: &str) -> Result<bool, Error> {
        match self
            .get::<Value>(&format!("/v1/models/{}", encode(target)))
            .await
        {
            Err(Error::Refused(_)) => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Starts a VM, and waits until it serves.
    pub async fn start(&self, target: &str) -> Result<(), Error> {
        let path = format!("/control/vms/{}", encode(target));
        self.call(Method::POST, &path, Bytes::new()).await.map(drop)
    }

    pub async fn stop(&self, target: &str) -> Result<(), Error> {
        let path = format!("/control/vms/{}", encode(target));
        self.call(Method::DELETE, &path, Bytes::new())
            .await
            .map(drop)
    }

    /// Has the gateway drop the prompts of the keys that have been revoked.
    pub async fn drop_revoked_prompts(&self) -> Result<(), Error> {
        self.call(Method::DELETE, "/control/revoked", Bytes::new())
            .await
            .map(drop)
    }

    /// Passes on a VM's log as it comes. With `follow`, that lasts until the VM ends.
    pub async fn log<E: From<Error>>(
        &self,
        target: &str,
        follow: bool,
        mut each: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let path = format!("/control/vms/{}/log?follow={follow}", encode(target));
        let mut response = self.call(Method::GET, &path, Bytes::new()).await?;
        while let Some(frame) = response.frame().await {
            each(&frame.map_err(broken)?.into_data().unwrap_or_default())?;
        }
        Ok(())
    }

    /// Posts `request`, which must ask for a stream, to the chat or the completions route.
    pub async fn stream(&self, path: &str, request: &Value) -> Result<Chunks<Incoming>, Error> {
        let response = self
            .call(Method::POST, path, request.to_string().into())
            .await?;
        Ok(Chunks::new(response.into_body()))
    }

    /// Sends a chat, and again for as long as it can be [adapted](ChatRequest::adapt) to a refusal. Also returns
    /// when the request that is answered was sent.
    pub async fn chat(&self, mut chat: ChatRequest) -> Result<(Chunks<Incoming>, Instant), Error> {
        loop {
            let sent = Instant::now();
            match self.stream(ChatRequest::PATH, chat.body()).await {
                Err(Error::Refused(message)) if chat.adapt(&message) => {}
                chunks => return Ok((chunks?, sent)),
            }
        }
    }

    /// Calls a route that answers in JSON.
    pub async fn post(&self, path: &str, request: &Value) -> Result<Value, Error> {
        decode(
            self.call(Method::POST, path, request.to_string().into())
                .await?,
        )
        .await
    }

    /// Calls any route: as the owner, unless the request has a key.
    pub async fn request(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let answer = net::unix::send_request(self.connect().await?, request).await;
        let (head, body) = answer.map_err(broken)?.into_parts();
        Ok(Response::from_parts(
            head,
            net::collect(body, usize::MAX).await.map_err(broken)?,
        ))
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        UnixStream::connect(&*self.0)
            .await
            .or(Err(Error::NotRunning))
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        decode(self.call(Method::GET, path, Bytes::new()).await?).await
    }

    async fn call(&self, method: Method, path: &str, body: Bytes) -> Result<net::Response, Error> {
        let response = net::unix::send(self.connect().await?, method, path, body).await;
        match response.map_err(broken)? {
            response if response.status() == StatusCode::OK => Ok(response),
            refusal => Err(Error::Refused(error_message(&decode(refusal).await?))),
        }
    }
}

async fn decode<T: DeserializeOwned>(response: net::Response) -> Result<T, Error> {
    let json = net::collect(response.into_body(), usize::MAX).await;
    serde_json::from_slice(&json.map_err(broken)?).map_err(broken)
}

fn broken(cause: impl ToString) -> Error {
    Error::Connection(cause.to_string())
}

/// A name as one segment of a path.
pub fn encode(name: &str) -> impl Display {
    utf8_percent_encode(name, NON_ALPHANUMERIC)
}
