//! One request to a model, from its body to its record in the ledger.
//!
//! Each request has a task of its own, which outlives a client that leaves for long enough to count the
//! work that was done. The VM or remote chooses the answer's text, but none of its headers, and not
//! how much of it we hold.

mod account;
mod clock;
mod remote;
mod reply;
mod vm;

use std::sync::Arc;

use api::{Endpoint, Writer};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use home::Destination;
use keys::Caller;
use ledger::Outcome;

use account::Account;
use reply::Reply;

use crate::access;
use crate::failure::Failure;
use crate::quota::Memory;
use crate::request::Request;
use crate::state::GatewayState;

const MAX_ANSWER_BYTES: usize = 64 << 20;

/// Why an exchange ends early.
#[derive(Debug)]
enum Interrupt {
    /// The client has left, or has stopped reading.
    ClientLeft,
    Failed(Failure),
}

impl Interrupt {
    /// Whether the input is longer than the context.
    fn is_too_long(&self) -> bool {
        matches!(self, Self::Failed(failure) if failure.details.overflow.is_some())
    }
}

impl<T: Into<Failure>> From<T> for Interrupt {
    fn from(failure: T) -> Self {
        Self::Failed(failure.into())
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
    account: Account,
    reply: Reply,
    memory: Memory,
    /// The writer of a VM's answer, if that is of generated text.
    writer: Option<Box<dyn Writer>>,
}

pub async fn answer(
    state: Arc<GatewayState>,
    caller: Caller,
    route: Endpoint,
    request: axum::extract::Request,
) -> Response {
    let (mut memory, mut in_flight) = (state.quotas.of(&caller).memory(), state.shutdown.track());
    let mut account = Account::open(Arc::clone(&state), caller, route, &request);
    let accepted = tokio::select! {
        accepted = accept(&state, &mut account, &mut memory, route, request) => accepted,
        () = in_flight.interrupted() => Err(Failure::shutting_down()),
    };
    let (request, destination) = match accepted {
        Ok(accepted) => accepted,
        Err(failure) => return account.fail(failure).await.into_response(),
    };
    let (reply, response) = Reply::new(route.dialect(), request.streams, in_flight);
    let exchange = Exchange {
        state,
        route,
        account,
        reply,
        memory,
        writer: None,
    };
    tokio::spawn(exchange.run(request, destination));
    let lost = |_| StatusCode::INTERNAL_SERVER_ERROR.into_response();
    response.await.unwrap_or_else(lost)
}

async fn accept(
    state: &Arc<GatewayState>,
    account: &mut Account,
    memory: &mut Memory,
    route: Endpoint,
    request: axum::extract::Request,
) -> Result<(Request, Destination), Failure> {
    let is_late = state.shutdown.refuses_requests();
    let request = Request::read(route, request, memory).await?;
    let name = request.model.clone().or_else(|| access::default(state));
    let name = name.ok_or_else(|| {
        Failure::bad_request("the request must name a model; /v1/models lists them")
    })?;
    account.set_target(&name);
    let destination = access::find(state, account.caller(), &name).await?;
    account.assign(&destination);
    if is_late {
        return Err(Failure::shutting_down());
    }
    account.admit().await?;
    Ok((request, destination))
}

impl Exchange {
    async fn run(mut self, request: Request, destination: Destination) {
        match self.attempt(request, destination).await {
            Ok(AnswerEnd::Whole(json)) => {
                self.account.close(StatusCode::OK, Outcome::Ok).await;
                // A client that does not read its answer keeps that in memory.
                self.reply.whole(Bytes::from_owner(Counted {
                    json,
                    _memory: self.memory,
                }));
            }
            Ok(AnswerEnd::Events(events, outcome)) => {
                self.account.close(StatusCode::OK, outcome).await;
                self.reply.end(events).await;
            }
            Err(Interrupt::Failed(failure)) => {
                let failure = self.account.fail(failure).await;
                self.reply.fail(failure, self.writer).await;
            }
            // An account that is dropped open is recorded as cancelled.
            Err(Interrupt::ClientLeft) => {}
        }
    }

    async fn attempt(
        &mut self,
        request: Request,
        destination: Destination,
    ) -> Result<AnswerEnd, Interrupt> {
        let target = match destination {
            Destination::Remote(remote) => return remote::relay(self, request, remote).await,
            Destination::Vm(target) => target,
        };
        let end = vm::answer(self, &request, &target).await;
        if let Err(Interrupt::Failed(failure)) = &end
            && !self.reply.is_named()
            && !self.reply.is_interrupted()
            && self.route.remote_path().is_some()
            && (failure.status.is_server_error() || failure.status == StatusCode::TOO_MANY_REQUESTS)
            && let Some(remote) =
                access::fallback(&self.state, self.account.caller(), &target).await
        {
            self.account.assign(&Destination::Remote(remote.clone()));
            self.writer = None;
            let request = match target.environment.system.clone() {
                Some(system) => request.with_system(system, &self.memory).await,
                None => request,
            };
            return remote::relay(self, request, remote).await;
        }
        end
    }
}

/// An answer that counts against its client's memory until it has been sent.
struct Counted {
    json: Bytes,
    _memory: Memory,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}
