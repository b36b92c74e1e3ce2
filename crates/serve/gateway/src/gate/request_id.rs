//! The id by which a request is known in its answer, in the log and in the ledger.

use api::REQUEST_ID;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;

/// The header that Anthropic's SDKs read.
const ANTHROPICS_HEADER: &str = "request-id";
const MAX_BYTES: usize = 200;

/// The id in the headers if it is printable ASCII and not too long, and otherwise a new one.
pub fn of(headers: &HeaderMap) -> String {
    let own = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let own = own.filter(|id| (1..=MAX_BYTES).contains(&id.len()) && !id.contains('\t'));
    own.map_or_else(|| api::new_id("req_"), String::from)
}

/// Puts the id in the headers of the request, and of its answer.
pub async fn assign(mut request: Request, next: Next) -> Response {
    let id = HeaderValue::try_from(of(request.headers())).expect("it is printable ASCII");
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let mut response = next.run(request).await;
    for name in [REQUEST_ID, ANTHROPICS_HEADER] {
        response.headers_mut().insert(name, id.clone());
    }
    response
}
