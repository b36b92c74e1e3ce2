//! The HTTP client. [`unix`] reaches a VM or a gateway, a [`Client`] reaches the network. A
//! [`Call`] adds redirects and deadlines to that, and a [`Download`] retries and checksums.

#![forbid(unsafe_code)]

mod call;
mod checksum;
mod client;
mod connector;
mod download;
mod error;
mod head;
mod payload;
mod retry;
pub mod unix;

use std::sync::LazyLock;

use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::runtime::{Builder, Handle};

pub use bytes::Bytes;
pub use call::{Call, answered_by, basic, is_same_server, without_credentials};
pub use checksum::{Algorithm, Checksum};
pub use client::Client;
pub use connector::Proxy;
pub use download::{Document, Download};
pub use error::Error;
pub use head::{Head, header};
pub use hyper::body::Incoming;
pub use hyper::http;
pub use payload::Payload;
pub use retry::{Failure, retry};
pub use url::{self, Url};

pub type Response = http::Response<Incoming>;

/// The most that a message's head may take, and the most that is read ahead.
pub const MAX_BUFFER: usize = 64 << 10;

/// Reads a whole body. Each chunk is copied, as keeping it would keep its whole read buffer.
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

/// Runs a request for code that blocks. The connections have a thread of their own, so this does
/// not depend on the caller's runtime making progress.
pub fn block_on<T>(request: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("the host has descriptors for one more runtime");
        let handle = runtime.handle().clone();
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        handle
    });
    RUNTIME.block_on(request)
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    #[test]
    fn an_answer_past_its_limit_is_cut_off() {
        let collect = |limit| super::block_on(super::collect(Full::from("0123456789"), limit));
        assert_eq!(collect(10).unwrap(), "0123456789");
        assert!(collect(9).unwrap_err().contains("over the limit"));
    }
}
