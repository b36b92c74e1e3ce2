//! A request as it is shown to people and programs.

use std::time::Duration;

use serde::Serialize;

use crate::Record;
use crate::time::{micros, utc_text};

/// A record, with the names, the order and the units of the view `requests`.
#[derive(Debug, Serialize)]
pub struct Row {
    /// The arrival, in UTC.
    pub started: String,
    /// The key's name, `anonymous` or `owner`.
    pub client: String,
    /// The request's `X-Nearmetal-Tag` header, cut to 200 characters.
    pub tag: String,
    /// The `model` that was asked for.
    pub target: String,
    /// The VM or remote that answered.
    pub vm: String,
    /// Whether that was a remote.
    pub remote: bool,
    /// The model that answered.
    pub model: String,
    pub route: String,
    /// The HTTP status, or 499 if the client left.
    pub status: u16,
    /// `ok`, `cancelled`, `refused` or `failed`. A request that has cost tokens is never `refused`.
    pub outcome: &'static str,
    /// The prompt's tokens, with the cached ones.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    /// The time from the arrival to the first token, so the queue and a cold start count.
    pub first_token_ms: Option<f64>,
    /// The time from the arrival to the end.
    pub duration_ms: f64,
    /// The request's share of the device's time. Remotes and the `native` and `lume` drivers have none.
    pub device_seconds: Option<f64>,
    /// The `X-Request-Id`: the caller's own, which need not be unique, or else `req_` and 24 hex digits.
    pub id: String,
    /// The error's code and its message to the client, cut to 500 characters.
    pub error: String,
    /// The VM's log line or the host path behind the error, cut to 2,000 characters. Only admins are shown it.
    pub cause: String,
    /// The time in the queue.
    pub queue_ms: Option<f64>,
    /// The wait for the VM to start.
    pub start_ms: Option<f64>,
    /// The time on the prompt.
    pub prompt_ms: Option<f64>,
    /// The time on decoding.
    pub decode_ms: Option<f64>,
    /// The name of the machine or the pod. Only a ledger on PostgreSQL has it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub host: String,
}

impl From<Record> for Row {
    fn from(record: Record) -> Self {
        let ms = |time: Duration| micros(time) as f64 / 1e3;
        Self {
            started: utc_text(record.started),
            client: record.client,
            tag: record.tag,
            target: record.target,
            vm: record.vm,
            remote: record.remote,
            model: record.model,
            route: record.route,
            status: record.status,
            outcome: record.outcome.into_str(),
            input_tokens: record.input_tokens,
            cached_tokens: record.cached_tokens,
            output_tokens: record.output_tokens,
            first_token_ms: record.first_token.map(ms),
            duration_ms: ms(record.duration),
            device_seconds: record.device.map(|time| micros(time) as f64 / 1e6),
            id: record.id,
            error: record.error,
            cause: record.cause,
            queue_ms: record.times.queue.map(ms),
            start_ms: record.times.start.map(ms),
            prompt_ms: record.times.prompt.map(ms),
            decode_ms: record.times.decode.map(ms),
            host: record.host,
        }
    }
}
