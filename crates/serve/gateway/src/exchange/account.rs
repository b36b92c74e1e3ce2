//! Accounting for a request: its record in the ledger and in the log, and its charge against the caller's limits.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use api::{Endpoint, Tokens};
use axum::extract::Request;
use axum::http::StatusCode;
use home::Destination;
use keys::Caller;
use ledger::{Outcome, Receipt, Record};
use terminal::{one_line, printable};

use super::clock::{Clock, Phase};
use crate::failure::Failure;
use crate::gate::request_id;
use crate::state::GatewayState;

/// nginx's status for a client that has left.
const CLIENT_LEFT: u16 = 499;

/// One request's usage. It is recorded once: when it is closed, or else as cancelled when it is dropped.
pub struct Account {
    state: Arc<GatewayState>,
    caller: Caller,
    since: Instant,
    record: Record,
    tokens: Tokens,
    pub clock: Clock,
    is_open: bool,
}

impl Account {
    pub fn open(
        state: Arc<GatewayState>,
        caller: Caller,
        route: Endpoint,
        request: &Request,
    ) -> Self {
        let mut record = Record::new(SystemTime::now());
        record.id = request_id::of(request.headers());
        record.client = caller.name().into();
        record.route = route.path().into();
        record.tag = request
            .headers()
            .get("x-nearmetal-tag")
            .map(printable)
            .unwrap_or_default();
        Self {
            state,
            caller,
            since: Instant::now(),
            record,
            tokens: Tokens::default(),
            clock: Clock::default(),
            is_open: true,
        }
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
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
    pub async fn admit(&self) -> Result<(), Failure> {
        let Some(keyring) = &self.state.keyring else {
            return Ok(());
        };
        keyring.admit(&self.caller).await.map_err(|limited| {
            let status = StatusCode::TOO_MANY_REQUESTS;
            Failure::new(status, "rate_limit_exceeded", &limited).retry_after(limited.retry_after)
        })
    }

    pub fn tokens(&self) -> Tokens {
        self.tokens
    }

    /// Sets the tokens so far.
    pub fn set_tokens(&mut self, tokens: Tokens) {
        if let Some(monitor) = &self.state.monitor
            && tokens.output > self.tokens.output
        {
            monitor.produced(&self.record.vm, tokens.output - self.tokens.output);
        }
        self.tokens = tokens;
    }

    pub fn add_device_time(&mut self, time: Option<Duration>) {
        if let Some(time) = time {
            self.record.device = Some(self.record.device.unwrap_or_default().saturating_add(time));
        }
    }

    /// Notes that a prompt was done at `at`.
    pub fn begin_decoding(&mut self, at: Instant) {
        self.clock.switch(Some(Phase::Decode), at);
        self.record.first_token = self
            .record
            .first_token
            .or(at.checked_duration_since(self.since));
    }

    /// Records the request as failed or refused, and returns the failure as the caller may see it.
    pub async fn fail(mut self, failure: Failure) -> Failure {
        // A refused request does not count against a key's limits, so it must have cost nothing.
        let is_refused = failure.status.is_client_error() && self.tokens == Tokens::default();
        self.record.error = failure.for_ledger();
        self.record.cause = failure.details.cause.clone().unwrap_or_default();
        let is_admin = self.caller.is_admin();
        self.close(
            failure.status,
            if is_refused {
                Outcome::Refused
            } else {
                Outcome::Failed
            },
        )
        .await;
        if is_admin {
            failure.for_admin()
        } else {
            failure
        }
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
        let Tokens {
            input,
            cached,
            output,
        } = self.tokens;
        let record = Record {
            input_tokens: input,
            cached_tokens: cached.min(input),
            output_tokens: output,
            times: self.clock.stop(),
            duration: self.since.elapsed(),
            status,
            outcome,
            ..self.record.clone()
        };
        match &self.state.keyring {
            Some(keyring) => {
                keyring.spend(&self.caller, input + output);
                tracing::info!("{}", log_line(&record));
            }
            // The terminal is the command's.
            None => tracing::debug!("{}", log_line(&record)),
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

/// Figures and our own names. Of what the caller wrote it has only the id.
fn log_line(record: &Record) -> String {
    let Record {
        id,
        client,
        route,
        status,
        input_tokens,
        cached_tokens,
        output_tokens,
        ..
    } = record;
    let (started, outcome) = (
        humantime::format_rfc3339_millis(record.started),
        record.outcome.into_str(),
    );
    let (vm, ms) = (one_line(&record.vm), record.duration.as_millis());
    let mut line = format!(
        "{started} {status} {outcome} {route} id={id:?} client={client:?} vm={vm:?} \
         input={input_tokens} cached={cached_tokens} output={output_tokens} ms={ms}"
    );
    line.extend(
        record
            .error
            .split_once(": ")
            .into_iter()
            .flat_map(|(code, _)| [" error=", code]),
    );
    line
}
