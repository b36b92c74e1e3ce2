//! Errors, in the shape that each API gives them.

use std::time::Duration;

use api::{Dialect, Invalid, Misfit};
use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use fleet::{Cause, Refusal};
use serde_json::{Value, json};
use terminal::printable;

/// The longest error from a VM or a remote that is parsed. A longer error is not parsed, but quoted in part.
const MAX_REPORT_BYTES: usize = 64 << 10;
const MAX_SILENT_WAIT_S: u64 = 120;
const MAX_QUOTE_CHARS: usize = 2000;

/// The dialect of the errors at `path`.
pub fn dialect(path: &str, headers: &HeaderMap) -> Dialect {
    // Both APIs have a /v1/models.
    let is_shared = path.starts_with("/v1/models");
    if path.starts_with("/v1/messages") || (is_shared && headers.contains_key("anthropic-version"))
    {
        Dialect::Anthropic
    } else {
        Dialect::OpenAi
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub code: Box<str>,
    /// What the caller is told.
    pub message: String,
    pub details: Box<Details>,
}

#[derive(Clone, Debug, Default)]
pub struct Details {
    /// The field at fault.
    param: Option<String>,
    pub retry_after: Option<Duration>,
    /// What the ledger keeps in place of a message that may quote a prompt or an answer.
    summary: Option<String>,
    /// The message for an admin, if it differs. It may quote a VM's log, or a path of the host.
    pub cause: Option<String>,
    /// The tokens of a prompt that is too long, and those of the context.
    pub overflow: Option<(usize, usize)>,
}

impl Failure {
    pub fn new(status: StatusCode, code: &str, message: impl ToString) -> Self {
        Self {
            status,
            code: code.into(),
            message: message.to_string(),
            details: Box::default(),
        }
    }

    /// Marks the message as one that may quote a prompt or an answer. The ledger gets `summary` instead.
    pub fn quoting(mut self, summary: impl ToString) -> Self {
        self.details.summary = Some(summary.to_string());
        self
    }

    /// The error as the ledger keeps it.
    pub fn for_ledger(&self) -> String {
        format!(
            "{}: {}",
            self.code,
            self.details.summary.as_ref().unwrap_or(&self.message)
        )
    }

    pub fn for_admin(mut self) -> Self {
        self.message = self.details.cause.take().unwrap_or(self.message);
        self
    }

    pub fn retry_after(mut self, wait: Duration) -> Self {
        self.details.retry_after = Some(wait);
        self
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

    pub fn shutting_down() -> Self {
        let message = "the gateway is shutting down; send the request again when it is back";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", message)
    }

    /// A prompt of `tokens`, or of more than that unless the count `is_exact`, that does not fit in `ctx`.
    pub fn too_long(tokens: usize, is_exact: bool, ctx: usize) -> Self {
        let least = if is_exact { "" } else { "at least " };
        // Agents look for this code or these words, to know that they should shorten their history.
        let message = format!(
            "the input ({least}{tokens} tokens) exceeds the available context size ({ctx} tokens); shorten it, or raise --ctx"
        );
        let mut failure = Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message);
        failure.details.overflow = Some((tokens, ctx));
        failure
    }

    /// A failure for which the VM is at fault, not the caller.
    pub fn vm(name: &str, cause: Cause) -> Self {
        Self::with_cause(StatusCode::BAD_GATEWAY, &format!("{name} failed"), cause)
    }

    fn with_cause(status: StatusCode, what: &str, Cause { summary, full }: Cause) -> Self {
        let mut failure = Self::new(status, "vm_failed", format!("{what}: {summary}"));
        if summary != full {
            failure.message += "; `nearmetal requests --failed` on its host says why";
            failure.details.cause = Some(format!("{what}: {full}"));
        }
        failure
    }

    pub fn remote(name: &str, cause: &str) -> Self {
        let message = format!("the remote {name} failed: {cause}");
        Self::new(StatusCode::BAD_GATEWAY, "remote_failed", message)
    }

    pub fn refused(name: &str, refusal: Refusal) -> Self {
        let unavailable = StatusCode::SERVICE_UNAVAILABLE;
        match refusal {
            Refusal::Full { retry_after, .. } => {
                Self::busy(format!("{name} is busy: {refusal}"), retry_after)
            }
            Refusal::BackingOff { cause, retry_after } => {
                let seconds = retry_after.as_secs() + 1;
                let what = format!(
                    "{name} is down: it keeps failing, and is not started again for {seconds} s"
                );
                Self::with_cause(unavailable, &what, cause).retry_after(retry_after)
            }
            Refusal::NoRoom(cause) => Self::new(unavailable, "out_of_memory", cause),
            Refusal::Failed(cause) => Self::vm(name, cause),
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
            // A remote may be a llama-server.
            Some("exceed_context_size_error") => "context_length_exceeded",
            Some(code) if code.len() <= 64 && code.bytes().all(|it| it.is_ascii_graphic()) => code,
            _ => "upstream_error",
        };
        let summary =
            format!("the model's server answered {status}; only the client has its words");
        let mut failure = Self::new(status, code, message).quoting(summary);
        failure.details.param = error["param"].as_str().map(|param| quote(param.as_bytes()));
        failure
    }

    pub fn body(&self, dialect: Dialect) -> Value {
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
                let message = match (&**code, self.details.overflow) {
                    (_, Some((tokens, ctx))) => {
                        &format!("prompt is too long: {tokens} tokens > {ctx} maximum; {message}")
                    }
                    ("context_length_exceeded", _) => &format!("prompt is too long: {message}"),
                    _ => message,
                };
                json!({"type": "error", "error": {"type": kind, "message": message}})
            }
            _ => {
                json!({"error": {"message": message, "type": kind, "param": self.details.param, "code": code}})
            }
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
        if let Some(wait) = self.details.retry_after {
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

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        let mut failure = Self::bad_request(&invalid);
        if invalid.field == "previous_response_id" {
            failure.code = "previous_response_not_found".into();
        }
        failure.details.param = Some(invalid.field).filter(|field| !field.is_empty());
        failure
    }
}

impl From<Misfit> for Failure {
    fn from(misfit: Misfit) -> Self {
        let message = format!(
            "the answer {misfit}; llama-server's grammar cannot enforce that, so say it in the prompt"
        );
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "schema_not_kept", message)
            .quoting("the answer does not fit the schema")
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
