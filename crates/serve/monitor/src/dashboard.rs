//! The data behind the dashboard. `dashboard/api.js` has its types.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::extract::{self, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use fleet::Status;
use keys::Caller;
use ledger::{By, Query, Reader, Record};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{Monitor, may_see};

/// The most groups on a page, which shows the groups with the most tokens.
const MAX_GROUPS: usize = 50;

type ErrorResponse = (StatusCode, Json<Value>);

/// The live state. It has counters, from whose change the page works out speeds.
pub async fn state(
    State(monitor): State<Monitor>,
    Extension(caller): Extension<Caller>,
) -> Json<Value> {
    // An error may name paths of the host, which are an admin's business only.
    let cause = |error: Option<String>, command| {
        error.map(|error| match caller.is_admin() {
            true => error,
            false => format!("{command} says why"),
        })
    };
    let vm = |vm: Status| {
        json!({
            "name": vm.name,
            "state": vm.phase,
            "driver": vm.driver,
            "accel": vm.accel,
            "active": vm.active,
            "queued": vm.queued,
            "guest_memory_bytes": vm.guest_memory_bytes,
            "device_seconds": vm.device_seconds,
            "bytes_read": vm.device.map(|meter| meter.bytes_read),
            "error": cause(vm.error, "`nearmetal ps`"),
        })
    };
    let vms: Value = monitor.vms(&caller).await.into_iter().map(vm).collect();
    let mut ledger = monitor.0.ledger.health();
    ledger.error = cause(ledger.error, "the gateway's log");
    let live = monitor.0.live.lock();
    let is_shown = |record: &&Record| caller.sees_only().is_none_or(|own| own == record.client);
    let produced = live.produced.iter().filter(|(vm, _)| may_see(&caller, vm));
    Json(json!({
        "now_ms": unix_ms(SystemTime::now()),
        "client": caller.name(),
        "sees_all": caller.sees_only().is_none(),
        "vms": vms,
        "produced": produced.map(|(vm, &tokens)| (vm.clone(), tokens.into())).collect::<Map<_, _>>(),
        "recent": live.recent.iter().filter(is_shown).map(request).collect::<Value>(),
        "ledger": ledger,
    }))
}

fn request(record: &Record) -> Value {
    json!({
        "started_ms": unix_ms(record.started),
        "client": record.client,
        "tag": record.tag,
        "vm": record.vm,
        "remote": record.remote,
        "input_tokens": record.input_tokens,
        "output_tokens": record.output_tokens,
        "first_token_ms": record.first_token.map(ms),
        "duration_ms": ms(record.duration),
        "outcome": record.outcome.into_str(),
    })
}

#[derive(Deserialize)]
pub struct UsageParams {
    by: String,
    since: String,
}

pub async fn usage(
    State(monitor): State<Monitor>,
    Extension(caller): Extension<Caller>,
    extract::Query(params): extract::Query<UsageParams>,
) -> Result<Json<Value>, ErrorResponse> {
    let wrong = |message: &str| error_response(StatusCode::BAD_REQUEST, message);
    let query = Query {
        by: vec![params.by.parse::<By>().map_err(|rule| wrong(&rule))?],
        since: Some(ledger::parse_time(&params.since).map_err(wrong)?),
        client: caller.sees_only().map(String::from),
        ..Query::default()
    };
    let usage = Reader::usage_async(monitor.0.ledger.home(), query).await;
    let usage = usage.map_err(|cause| error_response(StatusCode::INTERNAL_SERVER_ERROR, cause))?;
    let mut groups = usage.groups;
    groups.sort_by_key(|group| Reverse(group.figures.input_tokens + group.figures.output_tokens));
    let more = groups.len().saturating_sub(MAX_GROUPS);
    groups.truncate(MAX_GROUPS);
    let answer = json!({"groups": groups, "more": more, "total": usage.total});
    Ok(Json(answer))
}

fn error_response(status: StatusCode, message: &str) -> ErrorResponse {
    (status, Json(json!({"error": {"message": message}})))
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn unix_ms(time: SystemTime) -> f64 {
    ms(time.duration_since(UNIX_EPOCH).unwrap_or_default()).round()
}
