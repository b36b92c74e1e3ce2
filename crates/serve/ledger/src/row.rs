//! A request as it is shown to people and programs.

use std::time::Duration;

use serde::Serialize;

use crate::Record;
use crate::time::{micros, utc_text};

/// A record, with the names, the order and the units of the view `requests`.
#[derive(Debug, Serialize)]
pub struct Row {
    pub started: String,
    pub client: String,
    pub tag: String,
    pub target: String,
    pub vm: String,
    pub remote: bool,
    pub model: String,
    pub route: String,
    pub status: u16,
    pub outcome: &'static str,
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub first_token_ms: Option<f64>,
    pub duration_ms: f64,
    pub device_seconds: Option<f64>,
    pub id: String,
    pub error: String,
    pub cause: String,
    pub queue_ms: Option<f64>,
    pub start_ms: Option<f64>,
    pub prompt_ms: Option<f64>,
    pub decode_ms: Option<f64>,
    /// Only PostgreSQL's view has this.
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
