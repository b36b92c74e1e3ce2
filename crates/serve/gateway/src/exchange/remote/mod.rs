//! Relays a remote's answer, as the remote has written it.

mod client;
mod report;
mod tally;

use std::time::Duration;

use api::sse::Events;
use axum::http::header::RETRY_AFTER;
use axum::http::response::Parts;
use bytes::Bytes;
use home::Remote;
use hyper::body::Incoming;
use ledger::Outcome;

use tally::{StreamState, TokenCounter};

use super::clock::Phase;
use super::reply::is_event_stream;
use super::{AnswerEnd, Exchange, Interrupt, MAX_ANSWER_BYTES};
use crate::failure::Failure;
use crate::request::Request;
use crate::text::escape_controls;

/// The longest that a remote may send nothing, which is as long as the official clients wait. Our
/// comments in a stream keep them from timing out.
const TIMEOUT: Duration = Duration::from_secs(600);

struct Relay<'a> {
    exchange: &'a mut Exchange,
    remote: &'a Remote,
}

pub(super) async fn relay(
    exchange: &mut Exchange,
    request: Request,
    remote: Remote,
) -> Result<AnswerEnd, Interrupt> {
    let route = exchange.route;
    let path = route.remote_path().ok_or_else(|| {
        Failure::bad_request(format!(
            "{} is a remote, and only VMs have {}",
            remote.name,
            route.path()
        ))
    })?;
    let body = request.for_remote(&remote.model, &exchange.memory).await;
    let (hides_usage, betas) = (request.unasked_usage.is_some(), request.betas.clone());
    drop(request);
    exchange.account.clock.enter(Phase::Prompt);
    let client = exchange.state.remotes.clone();
    let mut relay = Relay {
        exchange,
        remote: &remote,
    };
    let (head, mut body) = relay
        .wait(client::send(
            &client,
            &remote,
            path,
            route.dialect(),
            betas,
            body,
        ))
        .await?
        .into_parts();
    // The request's bytes have gone.
    relay.exchange.memory.clear();
    relay.exchange.reply.name(&remote.name);
    let end = match head.status.as_u16() {
        200 if is_event_stream(&head.headers) => relay.stream(&mut body, hides_usage).await?,
        200 | 400..600 => relay.whole(&head, &mut body).await?,
        _ => return Err(relay.lost(&format!("it answered with status {}", head.status))),
    };
    // A connection is used again only if its last answer was read to the very end.
    tokio::spawn(tokio::time::timeout(
        Duration::from_secs(1),
        net::collect(body, net::MAX_BUFFER),
    ));
    Ok(end)
}

impl Relay<'_> {
    fn lost(&self, symptom: &str) -> Interrupt {
        Failure::remote(&self.remote.name, symptom).into()
    }

    async fn wait<T>(
        &mut self,
        next: impl Future<Output = Result<T, impl ToString>>,
    ) -> Result<T, Interrupt> {
        match self
            .exchange
            .reply
            .wait(tokio::time::timeout(TIMEOUT, next))
            .await?
        {
            Ok(next) => next.map_err(|symptom| self.lost(&symptom.to_string())),
            Err(_) => Err(self.lost(&format!("it sent nothing for {TIMEOUT:?}"))),
        }
    }

    async fn stream(
        &mut self,
        body: &mut Incoming,
        hides_usage: bool,
    ) -> Result<AnswerEnd, Interrupt> {
        self.exchange.reply.begin()?;
        let (mut events, mut counter) = (Events::new(body), TokenCounter::new(hides_usage));
        while let Some(chunk) = self.wait(events.next()).await? {
            let (chunk, state) = counter.events(escape_controls(chunk));
            self.count(&counter);
            match state {
                StreamState::Open => self.exchange.reply.send(chunk).await?,
                StreamState::End(outcome) => return Ok(AnswerEnd::Events(chunk, outcome)),
                StreamState::Error(failure) => {
                    self.exchange.reply.send(chunk).await?;
                    return Err(failure.into());
                }
            }
        }
        match counter.is_finished() {
            true => Ok(AnswerEnd::Events(Bytes::new(), Outcome::Ok)),
            false => Err(self.lost("its stream ended before its answer did")),
        }
    }

    async fn whole(&mut self, head: &Parts, body: &mut Incoming) -> Result<AnswerEnd, Interrupt> {
        let body = self.wait(net::collect(body, MAX_ANSWER_BYTES)).await?;
        if head.status != 200 {
            return Err(self.refusal(head, &body).into());
        }
        if self.exchange.reply.has_begun() {
            return Err(self.lost("it did not stream its answer"));
        }
        self.exchange.memory.grow(body.len())?;
        let count = move || {
            let json = escape_controls(body);
            Some((TokenCounter::of_whole(&json)?, json))
        };
        let counted = self.exchange.memory.blocking_if_large(count).await;
        let (counter, json) = counted.ok_or_else(|| self.lost("its answer is not JSON"))?;
        self.count(&counter);
        Ok(AnswerEnd::Whole(json))
    }

    fn count(&mut self, counter: &TokenCounter) {
        let account = &mut self.exchange.account;
        account.set_tokens(counter.counts());
        counter
            .first_token
            .into_iter()
            .for_each(|at| account.begin_decoding(at));
    }

    fn refusal(&self, head: &Parts, body: &[u8]) -> Failure {
        // It is our key that was refused, not the caller's; and such messages quote a part of it.
        if let 401 | 403 = head.status.as_u16() {
            let key = self.remote.key_env.as_deref().unwrap_or("--key-env");
            let cause = format!("it answered {}; check the key in {key}", head.status);
            return Failure::remote(&self.remote.name, &cause);
        }
        let seconds = head
            .headers
            .get(RETRY_AFTER)
            .and_then(|it| it.to_str().ok()?.parse().ok());
        let mut failure = Failure::reported(head.status, body);
        failure.details.retry_after = seconds.map(Duration::from_secs);
        failure
    }
}
