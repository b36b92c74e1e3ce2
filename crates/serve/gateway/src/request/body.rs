//! Reads a request's body, within a size limit for each body and its client's quota.

use std::io::{self, Read};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::CONTENT_ENCODING;
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http_body_util::BodyExt;
use ruzstd::decoding::StreamingDecoder;

use crate::failure::Failure;
use crate::quota::Memory;
use crate::text::quoted;

/// The limit on a body, both as it is sent and once it is decompressed. A VM has a limit of its own.
const MAX_BYTES: usize = 32 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Reads a body, and counts it in `memory`.
pub async fn read(request: Request, memory: &mut Memory) -> Result<Bytes, Failure> {
    let (head, body) = request.into_parts();
    if body.size_hint().lower() > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let mut bytes = receive(body, memory).await?;
    if let Some(encoding) = ContentEncoding::of(&head.headers)? {
        bytes = memory.blocking(move || encoding.decode(&bytes)).await?;
        memory.grow(bytes.len())?;
    }
    let bytes = Bytes::from(bytes);
    // Some editors begin a saved file with a byte-order mark.
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    Ok(bytes.slice_ref(text))
}

async fn receive(mut body: Body, memory: &mut Memory) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    while let Some(data) = next(&mut body).await? {
        if bytes.len() + data.len() > MAX_BYTES {
            return Err(too_large());
        }
        memory.grow(data.len())?;
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

async fn next(body: &mut Body) -> Result<Option<Bytes>, Failure> {
    let frame = tokio::time::timeout(READ_TIMEOUT, body.frame())
        .await
        .map_err(|_| {
            let message = format!("no more of the body came for {} s", READ_TIMEOUT.as_secs());
            Failure::new(StatusCode::REQUEST_TIMEOUT, "timeout", message)
        })?;
    let frame = frame.transpose();
    let frame =
        frame.map_err(|cause| Failure::bad_request(format!("the body broke off: {cause}")))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

fn too_large() -> Failure {
    Failure::too_large(format!("the body is over the limit of {MAX_BYTES} bytes"))
}

#[derive(Clone, Copy, Debug)]
enum ContentEncoding {
    Gzip,
    Deflate,
    Zstd,
}

impl ContentEncoding {
    fn of(headers: &HeaderMap) -> Result<Option<Self>, Failure> {
        let name = headers
            .get(CONTENT_ENCODING)
            .map_or(&[][..], |name| name.as_bytes());
        match String::from_utf8_lossy(name).to_ascii_lowercase().as_str() {
            "" | "identity" => Ok(None),
            "gzip" | "x-gzip" => Ok(Some(Self::Gzip)),
            "deflate" => Ok(Some(Self::Deflate)),
            "zstd" => Ok(Some(Self::Zstd)),
            other => Err(Failure::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "unsupported_encoding",
                format!(
                    "the Content-Encoding {} is not gzip, deflate or zstd",
                    quoted(other)
                ),
            )),
        }
    }

    fn decode(self, mut packed: &[u8]) -> Result<Vec<u8>, Failure> {
        let mut plain = Vec::new();
        // Zstandard's decoder stops after one frame.
        while !packed.is_empty() && plain.len() <= MAX_BYTES {
            let left = (MAX_BYTES + 1 - plain.len()) as u64;
            let decoder: io::Result<Box<dyn Read>> = match self {
                Self::Gzip => Ok(Box::new(MultiGzDecoder::new(&mut packed))),
                Self::Deflate => Ok(Box::new(ZlibDecoder::new(&mut packed))),
                Self::Zstd => StreamingDecoder::new(&mut packed)
                    .map(|decoder| Box::new(decoder) as _)
                    .map_err(io::Error::other),
            };
            decoder
                .and_then(|decoder| decoder.take(left).read_to_end(&mut plain))
                .map_err(|cause| {
                    Failure::bad_request(format!(
                        "the body is not what its Content-Encoding says: {cause}"
                    ))
                })?;
        }
        (plain.len() <= MAX_BYTES)
            .then_some(plain)
            .ok_or_else(too_large)
    }
}
