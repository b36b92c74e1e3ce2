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

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use keys::Caller;
use ledger::Outcome;

use account::Account;
use reply::Reply;
use tally::{Flow, Tally};
use upstream::{Kind, Upstream};

use crate::access;
use crate::endpoint::Endpoint;
use crate::failure::Failure;
use crate::request::Request;
use crate::sized;
use crate::state::GatewayState;
use crate::text::escape_controls;
use api::sse::Events;
use home::Destination;

const MAX_ANSWER_BYTES: usize = 64 << 20;

/// The longest that a remote may send nothing, which is as long as the official clients wait. Our
/// comments in a stream keep them from timing out.
const REMOTE_SILENCE: Duration = Duration::from_secs(600);

/// Why an exchange ends early.
#[derive(Debug)]
enum Break {
    /// The client has left, or has stopped reading.
    Gone,
    /// The connection to the VM or remote is broken. A VM's exit reason may explain that better.
    Lost(String),
    Failed(Failure),
}

impl From<Failure> for Break {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// The end of an answer. It is held back until the ledger has the request.
enum Last {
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
    let request = Request::read(&state.intake, route, request).await?;
    let name = request.summary.model.clone();
    let name = name.or_else(|| access::default(state));
    let name = name.ok_or_else(|| {
        Failure::bad_request("the request must name a model; /v1/models lists them")
    })?;
    account.ask_for(&name);
    let destination = access::find(state, account.caller(), &name).await?;
    account.assign(&destination);
    account.admit()?;
    Ok((request, destination))
}

/// Waits for `next`, with a timeout for a remote. A VM needs none, as its supervisor ends it if it hangs.
async fn unless_silent<T>(
    destination: &Destination,
    next: impl Future<Output = T>,
) -> Result<T, Break> {
    if let Destination::Vm(_) = destination {
        return Ok(next.await);
    }
    let next = tokio::time::timeout(REMOTE_SILENCE, next).await;
    next.map_err(|_| Break::Lost(format!("it sent nothing for {REMOTE_SILENCE:?}")))
}

impl Exchange {
    async fn run(mut self, destination: Destination) {
        let mut end = self.attempt(&destination).await;
        if let (Err(Break::Failed(failure)), Destination::Vm(target)) = (&end, &destination)
            && self.request.is_some()
            && self.route.remote_path().is_some()
            && (failure.status.is_server_error() || failure.status == StatusCode::TOO_MANY_REQUESTS)
            && let Some(remote) = access::fallback(&self.state, self.account.caller(), target).await
        {
            self.account.assign(&remote);
            end = self.attempt(&remote).await;
        }
        match end {
            Ok(Last::Whole(json)) => {
                self.account.close(StatusCode::OK, Outcome::Ok).await;
                self.reply.whole(json);
            }
            Ok(Last::Events(events, outcome)) => {
                self.account.close(StatusCode::OK, outcome).await;
                self.reply.end(events).await;
            }
            Err(Break::Failed(failure)) => {
                self.account.fail(&failure).await;
                self.reply.fail(failure).await;
            }
            // An account that is dropped open is recorded as cancelled.
            Err(Break::Gone | Break::Lost(_)) => {}
        }
    }

    async fn attempt(&mut self, destination: &Destination) -> Result<Last, Break> {
        let request = self.request.as_ref().expect("no one has answered it");
        let opening = Upstream::open(&self.state, destination, self.route, request);
        let mut upstream = self.reply.wait(opening).await??;
        let is_remote = matches!(destination, Destination::Remote(_));
        self.account.tally = Tally::new(is_remote && request.summary.unasked_usage.is_some());
        let prompts = request.summary.prompts.clone();
        let end = match self.relay(&mut upstream, destination).await {
            Err(Break::Lost(symptom)) => Err(upstream.blame(destination, symptom).await.into()),
            Err(Break::Gone) => {
                upstream.cancel(&mut self.account.tally).await;
                Err(Break::Gone)
            }
            Ok(last) => {
                upstream.count(prompts, &mut self.account.tally).await;
                Ok(last)
            }
            end => end,
        };
        self.account.charge(upstream.close(end.is_ok()));
        end
    }

    async fn relay(
        &mut self,
        upstream: &mut Upstream,
        destination: &Destination,
    ) -> Result<Last, Break> {
        let (kind, body) = {
            let head = unless_silent(destination, upstream.head());
            self.reply.wait(head).await???
        };
        self.request = None;
        self.reply.name(destination.name());
        if kind != Kind::Events {
            let whole = self.reply.wait(net::collect(body, MAX_ANSWER_BYTES));
            let whole = whole.await?.map_err(Break::Lost)?;
            return self.whole(kind, whole, destination).await;
        }
        self.reply.begin()?;
        let mut events = Events::new(body);
        loop {
            let next = self.reply.wait(unless_silent(destination, events.next()));
            let Some(piece) = next
                .await??
                .map_err(|cause| Break::Lost(cause.to_string()))?
            else {
                if self.account.tally.is_finished() {
                    return Ok(Last::Events(Bytes::new(), Outcome::Ok));
                }
                return Err(Break::Lost("its stream ended before its answer did".into()));
            };
            let (piece, flow) = self.account.tally.events(escape_controls(piece));
            self.account.report_progress();
            match flow {
                Flow::On => self.reply.send(piece).await?,
                Flow::End(outcome) => return Ok(Last::Events(piece, outcome)),
                Flow::Error(failure) => {
                    self.reply.send(piece).await?;
                    return Err(failure.into());
                }
            }
        }
    }

    async fn whole(
        &mut self,
        kind: Kind,
        body: Bytes,
        destination: &Destination,
    ) -> Result<Last, Break> {
        if let Kind::Error(head) = kind {
            return Err(head.failure(destination, &body).into());
        }
        if self.reply.has_begun() {
            return Err(Break::Lost("it did not stream its answer".into()));
        }
        let (json, tally) = sized(body.len(), move || {
            let json = escape_controls(body);
            let tally = Tally::of_whole(&json);
            (json, tally)
        })
        .await;
        self.account.tally = tally.ok_or_else(|| Break::Lost("its answer is not JSON".into()))?;
        Ok(Last::Whole(json))
    }
}
