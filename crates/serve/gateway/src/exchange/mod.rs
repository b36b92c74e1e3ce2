//! One request to a model, from its body to its record in the ledger.
//!
//! Each request has a task of its own, which outlives a client that leaves for long enough to count the
//! work that was done. The VM or remote chooses the answer's bytes, but none of its headers, and not
//! how much of it we hold.

mod account;
mod prompts;
mod reply;
mod report;
mod slots;
mod tally;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

use api::sse::Events;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use home::Destination;
use keys::Caller;
use ledger::Outcome;

use account::Account;
use reply::Reply;
use tally::{StreamState, TokenCounter};
use upstream::{BodyKind, Upstream};

use crate::access;
use crate::blocking_if_large;
use crate::endpoint::Endpoint;
use crate::failure::Failure;
use crate::request::Request;
use crate::state::GatewayState;
use crate::text::escape_controls;

const MAX_ANSWER_BYTES: usize = 64 << 20;

/// The longest that a remote may send nothing, which is as long as the official clients wait. Our
/// comments in a stream keep them from timing out.
const REMOTE_TIMEOUT: Duration = Duration::from_secs(600);

/// Why an exchange ends early.
#[derive(Debug)]
enum Interrupt {
    /// The client has left, or has stopped reading.
    ClientLeft,
    /// The connection to the VM or remote is broken. A VM's exit reason may explain that better.
    Lost(String),
    Failed(Failure),
}

impl From<Failure> for Interrupt {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// The end of an answer. It is held back until the ledger has the request.
enum AnswerEnd {
    Whole(Bytes),
    Events(Bytes, Outcome),
}

struct Exchange {
    state: Arc<GatewayState>,
    route: Endpoint,
    /// The request, which is kept until a VM or remote has begun to answer.
    request: Option<Request>,
    account: Account,
    reply: Reply,
}

pub async fn answer(
    state: Arc<GatewayState>,
    caller: Caller,
    route: Endpoint,
    request: axum::extract::Request,
) -> Response {
    let mut account = Account::open(Arc::clone(&state), caller, route);
    let (request, destination) = match accept(&state, &mut account, route, request).await {
        Ok(accepted) => accepted,
        Err(failure) => {
            account.fail(&failure).await;
            return failure.into_response();
        }
    };
    let (reply, response) = Reply::new(route.dialect(), request.summary.streams);
    let exchange = Exchange {
        state,
        route,
        request: Some(request),
        account,
        reply,
    };
    tokio::spawn(exchange.run(destination));
    let lost = |_| StatusCode::INTERNAL_SERVER_ERROR.into_response();
    response.await.unwrap_or_else(lost)
}

async fn accept(
    state: &Arc<GatewayState>,
    account: &mut Account,
    route: Endpoint,
    request: axum::extract::Request,
) -> Result<(Request, Destination), Failure> {
    account.tag(request.headers());
    let request = Request::read(&state.body_reader, route, request).await?;
    let name = request.summary.model.clone();
    let name = name.or_else(|| access::default(state));
    let name = name.ok_or_else(|| {
        Failure::bad_request("the request must name a model; /v1/models lists them")
    })?;
    account.set_target(&name);
    let destination = access::find(state, account.caller(), &name).await?;
    account.assign(&destination);
    account.admit()?;
    Ok((request, destination))
}

/// Waits for `next`, with a timeout for a remote. A VM needs none, as its supervisor ends it if it hangs.
async fn with_timeout<T>(
    destination: &Destination,
    next: impl Future<Output = T>,
) -> Result<T, Interrupt> {
    if let Destination::Vm(_) = destination {
        return Ok(next.await);
    }
    let next = tokio::time::timeout(REMOTE_TIMEOUT, next).await;
    next.map_err(|_| Interrupt::Lost(format!("it sent nothing for {REMOTE_TIMEOUT:?}")))
}

impl Exchange {
    async fn run(mut self, destination: Destination) {
        let mut end = self.attempt(&destination).await;
        if let (Err(Interrupt::Failed(failure)), Destination::Vm(target)) = (&end, &destination)
            && self.request.is_some()
            && self.route.remote_path().is_some()
            && (failure.status.is_server_error() || failure.status == StatusCode::TOO_MANY_REQUESTS)
            && let Some(remote) = access::fallback(&self.state, self.account.caller(), target).await
        {
            self.account.assign(&remote);
            end = self.attempt(&remote).await;
        }
        match end {
            Ok(AnswerEnd::Whole(json)) => {
                self.account.close(StatusCode::OK, Outcome::Ok).await;
                self.reply.whole(json);
            }
            Ok(AnswerEnd::Events(events, outcome)) => {
                self.account.close(StatusCode::OK, outcome).await;
                self.reply.end(events).await;
            }
            Err(Interrupt::Failed(failure)) => {
                self.account.fail(&failure).await;
                self.reply.fail(failure).await;
            }
            // An account that is dropped open is recorded as cancelled.
            Err(Interrupt::ClientLeft | Interrupt::Lost(_)) => {}
        }
    }

    async fn attempt(&mut self, destination: &Destination) -> Result<AnswerEnd, Interrupt> {
        let request = self.request.as_ref().expect("no one has answered it");
        let tenant = self.account.caller().tenant();
        let opening = Upstream::open(&self.state, destination, self.route, request, tenant);
        let mut upstream = self.reply.wait(opening).await??;
        let is_remote = matches!(destination, Destination::Remote(_));
        self.account.counter =
            TokenCounter::new(is_remote && request.summary.unasked_usage.is_some());
        let prompts = request.summary.prompts.clone();
        let end = match self.relay(&mut upstream, destination).await {
            Err(Interrupt::Lost(symptom)) => {
                let failure = upstream.explain_failure(destination, symptom).await;
                upstream.settle().await;
                Err(failure.into())
            }
            Err(Interrupt::ClientLeft) => {
                upstream.cancel(&mut self.account.counter).await;
                Err(Interrupt::ClientLeft)
            }
            Ok(last) => {
                upstream.count(prompts, &mut self.account.counter).await;
                Ok(last)
            }
            end @ Err(Interrupt::Failed(_)) => {
                upstream.settle().await;
                end
            }
        };
        let counts = self.account.counter.counts();
        self.account.charge(upstream.close(end.is_ok(), counts));
        end
    }

    async fn relay(
        &mut self,
        upstream: &mut Upstream,
        destination: &Destination,
    ) -> Result<AnswerEnd, Interrupt> {
        let (kind, body) = {
            let head = with_timeout(destination, upstream.head());
            self.reply.wait(head).await???
        };
        self.request = None;
        self.reply.name(destination.name());
        if kind != BodyKind::Events {
            let whole = self.reply.wait(net::collect(body, MAX_ANSWER_BYTES));
            let whole = whole.await?.map_err(Interrupt::Lost)?;
            return self.whole(kind, whole, destination).await;
        }
        self.reply.begin()?;
        let mut events = Events::new(body);
        loop {
            let next = self.reply.wait(with_timeout(destination, events.next()));
            let Some(chunk) = next
                .await??
                .map_err(|cause| Interrupt::Lost(cause.to_string()))?
            else {
                if self.account.counter.is_finished() {
                    return Ok(AnswerEnd::Events(Bytes::new(), Outcome::Ok));
                }
                return Err(Interrupt::Lost(
                    "its stream ended before its answer did".into(),
                ));
            };
            let (chunk, state) = self.account.counter.events(escape_controls(chunk));
            self.account.report_progress();
            match state {
                StreamState::Open => self.reply.send(chunk).await?,
                StreamState::End(outcome) => return Ok(AnswerEnd::Events(chunk, outcome)),
                StreamState::Error(failure) => {
                    self.reply.send(chunk).await?;
                    return Err(failure.into());
                }
            }
        }
    }

    async fn whole(
        &mut self,
        kind: BodyKind,
        body: Bytes,
        destination: &Destination,
    ) -> Result<AnswerEnd, Interrupt> {
        if let BodyKind::Error(head) = kind {
            return Err(head.failure(destination, &body).into());
        }
        if self.reply.has_begun() {
            return Err(Interrupt::Lost("it did not stream its answer".into()));
        }
        let (json, counter) = blocking_if_large(body.len(), move || {
            let json = escape_controls(body);
            let counter = TokenCounter::of_whole(&json);
            (json, counter)
        })
        .await;
        self.account.counter =
            counter.ok_or_else(|| Interrupt::Lost("its answer is not JSON".into()))?;
        Ok(AnswerEnd::Whole(json))
    }
}
