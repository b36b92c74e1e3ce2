//! Accounting for a request: its record in the ledger, and its charge against the caller's limits.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::http::{HeaderMap, StatusCode};
use home::Destination;
use keys::Caller;
use ledger::{Outcome, Receipt, Record};
use terminal::printable;

use super::tally::TokenCounter;
use crate::endpoint::Endpoint;
use crate::failure::Failure;
use crate::state::GatewayState;

/// nginx's status for a client that has left.
const CLIENT_LEFT: u16 = 499;

/// One request's usage. It is recorded once: when it is closed, or else as cancelled when it is dropped.
pub struct Account {
    state: Arc<GatewayState>,
    caller: Caller,
    since: Instant,
    record: Record,
    pub counter: TokenCounter,
    /// The output tokens that the monitor has been told of.
    reported: u64,
    is_open: bool,
}

impl Account {
    pub fn open(state: Arc<GatewayState>, caller: Caller, route: Endpoint) -> Self {
        let mut record = Record::new(SystemTime::now());
        record.client = caller.name().into();
        record.route = route.path().into();
        Self {
            state,
            caller,
            since: Instant::now(),
            record,
            counter: TokenCounter::default(),
            reported: 0,
            is_open: true,
        }
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn tag(&mut self, headers: &HeaderMap) {
        if let Some(tag) = headers.get("x-nearmetal-tag") {
            self.record.tag = printable(tag);
        }
    }

    pub fn set_target(&mut self, target: &str) {
        self.record.target = printable(target);
    }

    pub fn assign(&mut self, destination: &Destination) {
        // A clone's number is of no use after its command has ended.
        if matches!(destination, Destination::Vm(target) if target.clone.is_some()) {
            self.record.target = destination.name().into();
        }
        self.record.vm = destination.name().into();
        self.record.model = destination.model().into();
        self.record.remote = matches!(destination, Destination::Remote(_));
    }

    /// Counts the request against its key's limits.
    pub fn admit(&self) -> Result<(), Failure> {
        let Some(keyring) = &self.state.keyring else {
            return Ok(());
        };
        keyring.admit(&self.caller).map_err(|limited| {
            let status = StatusCode::TOO_MANY_REQUESTS;
            Failure::new(status, "rate_limit_exceeded", &limited).retry_after(limited.retry_after)
        })
    }

    pub fn charge(&mut self, device: Option<Duration>) {
        self.record.device = device;
    }

    pub fn report_progress(&mut self) {
        let output = self.counter.counts().output;
        if let Some(monitor) = &self.state.monitor
            && output > self.reported
        {
            monitor.produced(&self.record.vm, output - self.reported);
            self.reported = output;
        }
    }

    pub async fn fail(self, failure: &Failure) {
        let outcome = if failure.status.is_client_error() {
            Outcome::Refused
        } else {
            Outcome::Failed
        };
        self.close(failure.status, outcome).await;
    }

    /// Records the request, and returns when the record would survive the gateway being killed.
    pub async fn close(mut self, status: StatusCode, outcome: Outcome) {
        if let Some(receipt) = self.record_once(status.as_u16(), outcome) {
            receipt.written().await;
        }
    }

    fn record_once(&mut self, status: u16, outcome: Outcome) -> Option<Receipt> {
        if !std::mem::take(&mut self.is_open) {
            return None;
        }
        self.report_progress();
        let (counts, first_token) = (self.counter.counts(), self.counter.first_token);
        let record = Record {
            input_tokens: counts.input,
            cached_tokens: counts.cached.min(counts.input),
            output_tokens: counts.output,
            first_token: first_token.and_then(|at| at.checked_duration_since(self.since)),
            duration: self.since.elapsed(),
            status,
            outcome,
            ..self.record.clone()
        };
        // Only figures and our own names: no prompt, and nothing else that the caller wrote.
        tracing::debug!(client = record.client, vm = record.vm, route = record.route, status, ?counts, duration = ?record.duration, "answered");
        if let Some(keyring) = &self.state.keyring {
            keyring.spend(&self.caller, counts.input + counts.output);
        }
        if let Some(monitor) = &self.state.monitor {
            monitor.observe(&record);
        }
        Some(self.state.ledger.as_ref()?.record(record))
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.record_once(CLIENT_LEFT, Outcome::Cancelled);
    }
}
