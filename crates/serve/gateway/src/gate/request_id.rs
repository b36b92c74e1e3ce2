//! The id by which a request is known in its answer, in the log and in the ledger.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;

const HEADER: &str = "x-request-id";
/// The header that Anthropic's SDKs read.
const ANTHROPICS_HEADER: &str = "request-id";
const MAX_BYTES: usize = 200;

/// Printable ASCII.
#[derive(Clone, Debug)]
pub struct RequestId(pub Arc<str>);

impl RequestId {
    /// The caller's own id if it has sent one that can be kept, and otherwise a new one.
    fn of(headers: &HeaderMap) -> Self {
        let own = headers.get(HEADER).and_then(|id| id.to_str().ok());
        let own = own.filter(|id| (1..=MAX_BYTES).contains(&id.len()) && !id.contains('\t'));
        own.map_or_else(Self::new, |id| Self(id.into()))
    }

    pub fn new() -> Self {
        Self(api::new_id("req_").into())
    }
}

/// Puts the id in the request's extensions, and in the answer's headers.
pub async fn assign(mut request: Request, next: Next) -> Response {
    let id = RequestId::of(request.headers());
    let value = HeaderValue::from_str(&id.0).expect("it is printable ASCII");
    request.extensions_mut().insert(id);
    let mut response = next.run(request).await;
    for name in [HEADER, ANTHROPICS_HEADER] {
        response.headers_mut().insert(name, value.clone());
    }
    response
}
