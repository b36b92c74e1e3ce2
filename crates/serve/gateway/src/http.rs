//! One HTTP request on a connection of its own. Dropping the response closes the connection, and
//! that is how llama-server learns that its caller has gone.

use axum::http::header::{CONTENT_TYPE, HOST};
use axum::http::{HeaderValue, Method, Request, Response};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

/// The most that a message's head may take, and the most that is read ahead.
pub const MAX_BUFFER: usize = 64 << 10;

/// `path` is already percent-encoded.
pub async fn send(
    stream: UnixStream,
    method: Method,
    path: &str,
    json: Bytes,
) -> Result<Response<Incoming>, String> {
    let request = Request::builder().method(method).uri(path).body(json);
    send_request(stream, request.map_err(|cause| cause.to_string())?).await
}

pub async fn send_request(
    stream: UnixStream,
    mut request: Request<Bytes>,
) -> Result<Response<Incoming>, String> {
    for (name, value) in [(HOST, "localhost"), (CONTENT_TYPE, "application/json")] {
        let value = HeaderValue::from_static(value);
        request.headers_mut().entry(name).or_insert(value);
    }
    let handshake = hyper::client::conn::http1::Builder::new()
        .max_buf_size(MAX_BUFFER)
        .handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(|cause| cause.to_string())?;
    tokio::spawn(connection);
    sender
        .send_request(request.map(Full::new))
        .await
        .map_err(|cause| cause.to_string())
}

/// Copies each chunk, as keeping it would keep the whole buffer that it was read into.
pub async fn collect(
    mut body: impl Body<Data = Bytes, Error: ToString> + Unpin,
    limit: usize,
) -> Result<Bytes, String> {
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame.map_err(|cause| cause.to_string())?.data_ref() {
            whole.extend_from_slice(data);
        }
        if whole.len() > limit {
            return Err(format!("its answer is over the limit of {limit} bytes"));
        }
    }
    Ok(whole.into())
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    #[tokio::test]
    async fn an_endless_answer_is_cut_off() {
        let chunks = std::iter::repeat(Ok::<_, Infallible>("0123456789"));
        let body = axum::body::Body::from_stream(futures_util::stream::iter(chunks));
        assert!(
            collect(body, 99)
                .await
                .unwrap_err()
                .contains("over the limit")
        );
    }
}
