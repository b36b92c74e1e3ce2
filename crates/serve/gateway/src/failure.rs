//! Errors, in the shape that each API gives them.

use std::time::Duration;

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use fleet::Refusal;
use serde_json::{Value, json};
use terminal::printable;

/// The longest error from a VM or a remote that is parsed. A longer error is not parsed, but quoted in part.
const MAX_REPORT_BYTES: usize = 64 << 10;
const MAX_SILENT_WAIT_S: u64 = 120;
const MAX_QUOTE_CHARS: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    /// OpenAI's shape, but with events of its own.
    Responses,
    Anthropic,
}

impl Dialect {
    pub fn of(path: &str, headers: &HeaderMap) -> Self {
        // Both APIs have a /v1/models.
        let is_shared = path.starts_with("/v1/models");
        if path.starts_with("/v1/messages")
            || (is_shared && headers.contains_key("anthropic-version"))
        {
            Self::Anthropic
        } else {
            Self::OpenAi
        }
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    code: String,
    pub message: String,
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn new(status: StatusCode, code: &str, message: impl ToString) -> Self {
        Self {
            status,
            code: code.into(),
            message: message.to_string(),
            retry_after: None,
        }
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self {
            retry_after: Some(wait),
            ..self
        }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn forbidden(message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    pub fn too_large(message: impl ToString) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    }

    pub fn busy(message: impl ToString, wait: Duration) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message).retry_after(wait)
    }

    pub fn starting() -> Self {
        let message = "the models are still starting";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "starting", message)
    }

    /// A failure for which the VM is at fault, not the caller.
    pub fn vm(name: &str, cause: &str) -> Self {
        let message = format!("{name} failed: {cause}");
        Self::new(StatusCode::BAD_GATEWAY, "vm_failed", message)
    }

    pub fn remote(name: &str, cause: &str) -> Self {
        let message = format!("the remote {name} failed: {cause}");
        Self::new(StatusCode::BAD_GATEWAY, "remote_failed", message)
    }

    pub fn refused(name: &str, refusal: Refusal) -> Self {
        let unavailable = |code, message| Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message);
        match refusal {
            Refusal::Full { retry_after, .. } => {
                Self::busy(format!("{name} is busy: {refusal}"), retry_after)
            }
            Refusal::BackingOff { retry_after, .. } => {
                unavailable("vm_failed", format!("{name} is down: {refusal}"))
                    .retry_after(retry_after)
            }
            Refusal::NoRoom(cause) => unavailable("out_of_memory", cause),
            Refusal::Failed(cause) => Self::vm(name, &cause),
            Refusal::TooManyAnswers { .. } => Self::bad_request(refusal),
            Refusal::TooLarge(cause) => Self::too_large(cause),
        }
    }

    /// The error that a VM or a remote has reported, in any API's shape.
    pub fn reported(status: StatusCode, body: &[u8]) -> Self {
        let body = &body[..body.len().min(MAX_REPORT_BYTES)];
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = json.get("error").unwrap_or(&json);
        let quote = |text: &[u8]| format!("{:.MAX_QUOTE_CHARS$}", printable(text).trim());
        let message = error["message"].as_str().or(error.as_str());
        let mut message = quote(message.map_or(body, str::as_bytes));
        if message.is_empty() {
            message = format!("the model's server answered {status}, and gave no reason");
        }
        let code = match error["code"].as_str().or(error["type"].as_str()) {
            // Agents look for OpenAI's word, to know that they should shorten their history.
            Some("exceed_context_size_error") => "context_length_exceeded",
            code => &quote(code.unwrap_or("upstream_error").as_bytes()),
        };
        Self::new(status, code, message)
    }

    fn body(&self, dialect: Dialect) -> Value {
        let kind = match (self.status.as_u16(), dialect) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (429, _) => "rate_limit_error",
            (404, Dialect::Anthropic) => "not_found_error",
            (413, Dialect::Anthropic) => "request_too_large",
            (503, Dialect::Anthropic) => "overloaded_error",
            (500.., Dialect::Anthropic) => "api_error",
            (500.., _) => "server_error",
            _ => "invalid_request_error",
        };
        let Self { code, message, .. } = self;
        match dialect {
            Dialect::Anthropic => {
                // Its errors have no code, so agents look for these words.
                let message = match code.as_str() {
                    "context_length_exceeded" => &format!("prompt is too long: {message}"),
                    _ => message,
                };
                json!({"type": "error", "error": {"type": kind, "message": message}})
            }
            _ => json!({"error": {"message": message, "type": kind, "param": null, "code": code}}),
        }
    }

    /// The last event of a stream that cannot go on.
    pub fn event(&self, dialect: Dialect) -> String {
        let body = self.body(dialect);
        match dialect {
            Dialect::OpenAi => format!("data: {body}\n\n"),
            Dialect::Anthropic => format!("event: error\ndata: {body}\n\n"),
            Dialect::Responses => {
                // The API has the fields at the top; its clients raise only for the fields in `error`.
                let mut event = body["error"].clone();
                event["type"] = "error".into();
                event["error"] = body["error"].clone();
                // Codex reads a cause only from this event.
                let response = json!({"status": "failed", "error": body["error"]});
                let failed = json!({"type": "response.failed", "response": response});
                format!("event: error\ndata: {event}\n\nevent: response.failed\ndata: {failed}\n\n")
            }
        }
    }

    pub fn respond(&self, dialect: Dialect) -> Response {
        let mut response = (self.status, Json(self.body(dialect))).into_response();
        let headers = response.headers_mut();
        if let Some(wait) = self.retry_after {
            let seconds = wait
                .as_secs()
                .saturating_add((wait.subsec_nanos() > 0).into());
            headers.insert(RETRY_AFTER, seconds.max(1).into());
            // Anthropic's SDK would sleep through all of it, and not raise.
            if seconds > MAX_SILENT_WAIT_S {
                headers.insert("x-should-retry", HeaderValue::from_static("false"));
            }
        }
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

/// A response in OpenAI's shape. It carries the failure, so that the gate can render another API's shape.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = self.respond(Dialect::OpenAi);
        response.extensions_mut().insert(self);
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servers_complaint_is_found_in_any_shape_and_made_printable() {
        for body in [
            r#"{"error": {"code": 400, "message": "no\u001b[31m way"}}"#,
            r#"{"error": "no way"}"#,
            r#"{"type": "server_error", "message": "no way"}"#,
            "no way\r\n",
        ] {
            let failure = Failure::reported(StatusCode::BAD_REQUEST, body.as_bytes());
            assert_eq!(failure.message, "no way");
        }
    }
}
