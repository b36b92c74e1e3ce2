//! One request on a Unix socket of its own. Dropping the response closes the connection, which is
//! how llama-server learns that its caller has gone.

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

use crate::{MAX_BUFFER, Response};

/// The body of an answer with status 200, if there is one within `limit`.
pub async fn fetch(
    stream: UnixStream,
    method: Method,
    path: &str,
    json: Bytes,
    limit: usize,
) -> Option<Bytes> {
    let (head, body) = send(stream, method, path, json).await.ok()?.into_parts();
    let body = crate::collect(body, limit).await.ok();
    body.filter(|_| head.status == 200)
}

/// `path` is already percent-encoded.
pub async fn send(
    stream: UnixStream,
    method: Method,
    path: &str,
    json: Bytes,
) -> Result<Response, String> {
    let request = Request::builder().method(method).uri(path).body(json);
    send_request(stream, request.map_err(|cause| cause.to_string())?).await
}

pub async fn send_request(
    stream: UnixStream,
    mut request: Request<Bytes>,
) -> Result<Response, String> {
    for (name, value) in [(HOST, "localhost"), (CONTENT_TYPE, "application/json")] {
        let value = HeaderValue::from_static(value);
        request.headers_mut().entry(name).or_insert(value);
    }
    let handshake = hyper::client::conn::http1::Builder::new()
        .max_buf_size(MAX_BUFFER)
        .handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(|cause| cause.to_string())?;
    tokio::spawn(connection);
    let response = sender.send_request(request.map(Full::new)).await;
    response.map_err(|cause| cause.to_string())
}
