//! The data behind the dashboard. `dashboard/api.js` has its types.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::extract::{self, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use fleet::Status;
use keys::Caller;
use ledger::{By, Query, Reader, Record, Row, Usage};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Monitor;
use crate::recent::FirstToken;
use crate::visible::{self, Visible};

/// The most groups on a page, which shows the groups with the most tokens.
const MAX_GROUPS: usize = 50;

type ErrorResponse = (StatusCode, Json<Value>);

/// The live state. It has counters, from whose change the page works out speeds.
pub async fn state(
    State(monitor): State<Monitor>,
    Extension(caller): Extension<Caller>,
) -> Json<Value> {
    Json(vmm::blocking(move || live_state(&monitor, &caller)).await)
}

fn live_state(monitor: &Monitor, caller: &Caller) -> Value {
    let vm = |vm: Status| {
        json!({
            "name": vm.name,
            "state": vm.phase,
            // A VM whose record is damaged has no known model or driver.
            "driver": (!vm.model.is_empty()).then_some(vm.driver),
            "accel": vm.accel,
            "active": vm.active,
            "queued": vm.queued,
            "guest_memory_bytes": vm.guest_memory_bytes,
            "device_seconds": vm.device_seconds,
            "bytes_read": vm.device.map(|meter| meter.bytes_read),
            "error": vm.error.map(|error| visible::error(caller, error)),
        })
    };
    let visible = Visible::to(caller, &monitor.0.fleet);
    let vms: Value = visible.vms().into_iter().map(vm).collect();
    let mut ledger = monitor.0.ledger.health();
    ledger.error = (ledger.error).map(|error| visible::error(caller, error));
    let (recent, mut produced) = {
        let live = monitor.0.live.lock();
        (live.recent.of(caller.sees_only()), live.produced.clone())
    };
    produced.retain(|vm, _| visible.includes(vm));
    let row = |record: &Arc<Record>| Row::from(visible::request(caller, Record::clone(record)));
    json!({
        "now_ms": ms(UNIX_EPOCH.elapsed().unwrap_or_default()).round(),
        "client": caller.name(),
        "has_key": matches!(caller, Caller::Key(_)),
        "sees_all": caller.sees_only().is_none(),
        "vms": vms,
        "produced": produced,
        "recent": Vec::from_iter(recent.listed.iter().map(row)),
        "first_tokens": Vec::from_iter(recent.timed.iter().map(point)),
        "ledger": ledger,
    })
}

/// A point on the chart of first-token times.
fn point(FirstToken { time, parties }: &FirstToken) -> Value {
    json!({
        "ms": ms(*time),
        "client": parties.client,
        "vm": parties.vm,
        "remote": parties.remote,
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
    let usage = Reader::new(monitor.0.ledger.location()).usage_async(query, summarise);
    (usage.await).map_err(|cause| error_response(StatusCode::INTERNAL_SERVER_ERROR, cause))
}

fn summarise(
    Usage {
        mut groups, total, ..
    }: Usage,
) -> Json<Value> {
    groups.sort_by_key(|group| Reverse(group.figures.input_tokens + group.figures.output_tokens));
    let more = groups.len().saturating_sub(MAX_GROUPS);
    groups.truncate(MAX_GROUPS);
    Json(json!({"groups": groups, "more": more, "total": total}))
}

fn error_response(status: StatusCode, message: &str) -> ErrorResponse {
    (status, Json(json!({"error": {"message": message}})))
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
