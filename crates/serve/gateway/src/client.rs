//! How commands talk to a gateway, through its control socket.

use std::path::Path;

use axum::http::{Method, Request, Response, StatusCode};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use machine::named::{Outcome, VmCommand};
use machine::{RunDir, SocketPath};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use terminal::printable;
use tokio::net::UnixStream;

use crate::events::Events;
use crate::{CONTROL_SOCKET, Error, http};

#[derive(Debug)]
pub struct Client(SocketPath);

impl Client {
    /// The gateway that is running for `home`.
    pub async fn find(home: &Path) -> Result<Self, Error> {
        let client = Self::at(&RunDir::root(home)?)?;
        client.connect().await?;
        Ok(client)
    }

    pub(crate) fn at(dir: &Path) -> Result<Self, Error> {
        Ok(Self(SocketPath::new(dir, CONTROL_SOCKET)?))
    }

    /// The rows of `ps`.
    pub async fn vms(&self) -> Result<Vec<Value>, Error> {
        decode(self.call(Method::GET, "/control/vms", Bytes::new()).await?).await
    }

    /// The target that requests go to when they name none.
    pub async fn default_target(&self) -> Result<Option<String>, Error> {
        decode(
            self.call(Method::GET, "/control/default", Bytes::new())
                .await?,
        )
        .await
    }

    /// The targets that `serve` was given, each with its model's name. They need their models even
    /// while they are stopped.
    pub async fn named_targets(&self) -> Result<Vec<(String, String)>, Error> {
        decode(
            self.call(Method::GET, "/control/named", Bytes::new())
                .await?,
        )
        .await
    }

    /// Calls any route: as the owner, unless the request has a key.
    pub async fn request(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let answer = http::send_request(self.connect().await?, request).await;
        let (head, body) = answer.map_err(broken)?.into_parts();
        let body = body.collect().await.map_err(broken)?.to_bytes();
        Ok(Response::from_parts(head, body))
    }

    pub async fn knows(&self, target: &str) -> Result<bool, Error> {
        let response = self
            .send(
                Method::GET,
                &format!("/v1/models/{}", encode(target)),
                Bytes::new(),
            )
            .await?;
        Ok(response.status() == StatusCode::OK)
    }

    /// Returns when it serves.
    pub async fn start(&self, target: &str) -> Result<(), Error> {
        let path = format!("/control/vms/{}", encode(target));
        self.call(Method::POST, &path, Bytes::new()).await.map(drop)
    }

    pub async fn order(&self, vm: &str, order: &VmCommand) -> Result<Outcome, Error> {
        let (path, body) = (
            format!("/control/orders/{}", encode(vm)),
            serde_json::to_vec(order),
        );
        decode(
            self.call(Method::POST, &path, body.map_err(broken)?.into())
                .await?,
        )
        .await
    }

    /// The sign that the host is short of memory, if it is.
    pub async fn pressure(&self) -> Result<Option<String>, Error> {
        decode(
            self.call(Method::GET, "/control/pressure", Bytes::new())
                .await?,
        )
        .await
    }

    pub async fn stop(&self, target: &str) -> Result<(), Error> {
        self.call(
            Method::DELETE,
            &format!("/control/vms/{}", encode(target)),
            Bytes::new(),
        )
        .await
        .map(drop)
    }

    /// Passes on the log as it comes. With `follow`, that lasts until the VM ends.
    pub async fn log<E: From<Error>>(
        &self,
        target: &str,
        follow: bool,
        each: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let path = format!("/control/vms/{}/log?follow={follow}", encode(target));
        pass_on(self.call(Method::GET, &path, Bytes::new()).await?, each).await
    }

    /// Passes on the answer to a request for `/v1/completions` as it comes.
    pub async fn complete<E: From<Error>>(
        &self,
        request: &Value,
        each: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let body = request.to_string().into();
        pass_on(
            self.call(Method::POST, "/v1/completions", body).await?,
            each,
        )
        .await
    }

    pub async fn chat(&self, target: &str, messages: &[Value]) -> Result<Chat, Error> {
        self.chat_with(&json!({"model": target, "messages": messages, "stream": true}))
            .await
    }

    /// `body` must ask for a stream.
    pub async fn chat_with(&self, body: &Value) -> Result<Chat, Error> {
        let response = self
            .call(
                Method::POST,
                "/v1/chat/completions",
                body.to_string().into(),
            )
            .await?;
        Ok(Chat {
            events: Events::new(response.into_body()),
            cut_short: false,
            has_reasoned: false,
            output_tokens: None,
        })
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        UnixStream::connect(&self.0)
            .await
            .map_err(|_| Error::NotRunning)
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<Response<Incoming>, Error> {
        http::send(self.connect().await?, method, path, body)
            .await
            .map_err(broken)
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<Response<Incoming>, Error> {
        let response = self.send(method, path, body).await?;
        match response.status() {
            StatusCode::OK => Ok(response),
            _ => Err(refusal(&decode(response).await?)),
        }
    }
}

/// An answer that is being written.
#[derive(Debug)]
pub struct Chat {
    events: Events<Incoming>,
    /// The context filled up before the model had finished.
    pub cut_short: bool,
    /// The model has begun to think, which is not among the pieces.
    pub has_reasoned: bool,
    /// Known at the end, if the request asked for its usage.
    pub output_tokens: Option<u64>,
}

impl Chat {
    /// The next piece of text, as the guest sent it; `None` at the end.
    pub async fn next(&mut self) -> Result<Option<String>, Error> {
        let Some(events) = self.events.next().await.map_err(broken)? else {
            return Ok(None);
        };
        let mut text = String::new();
        for data in events
            .split(|&byte| byte == b'\n')
            .filter_map(|line| line.strip_prefix(b"data: "))
        {
            // The last event is not JSON.
            let event: Value = serde_json::from_slice(data).unwrap_or_default();
            if event.get("error").is_some() {
                return Err(refusal(&event));
            }
            let choice = &event["choices"][0];
            self.cut_short |= choice["finish_reason"] == "length";
            let has = |key: &str| {
                choice["delta"][key]
                    .as_str()
                    .is_some_and(|text| !text.is_empty())
            };
            self.has_reasoned |= has("reasoning_content") || has("reasoning");
            self.output_tokens = event["usage"]["completion_tokens"]
                .as_u64()
                .or(self.output_tokens);
            text.push_str(choice["delta"]["content"].as_str().unwrap_or_default());
        }
        Ok(Some(text))
    }
}

async fn pass_on<E: From<Error>>(
    response: Response<Incoming>,
    mut each: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let mut body = response.into_body();
    while let Some(frame) = body.frame().await {
        frame
            .map_err(broken)?
            .data_ref()
            .map_or(Ok(()), |data| each(data))?;
    }
    Ok(())
}

async fn decode<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T, Error> {
    serde_json::from_slice(
        &response
            .into_body()
            .collect()
            .await
            .map_err(broken)?
            .to_bytes(),
    )
    .map_err(broken)
}

fn refusal(body: &Value) -> Error {
    Error::Refused(printable(
        body["error"]["message"]
            .as_str()
            .unwrap_or("the server gave no reason")
            .as_bytes(),
    ))
}

fn broken(cause: impl ToString) -> Error {
    Error::Connection(cause.to_string())
}

fn encode(name: &str) -> impl std::fmt::Display {
    utf8_percent_encode(name, NON_ALPHANUMERIC)
}
