//! Has a VM answer a request, in one or more pieces.
//!
//! A piece is one request to llama-server: one choice of one prompt, or a few inputs. Each waits its turn
//! in the VM's queue, so other clients get in between, and each is counted by itself.

mod batch;
mod engine;
mod generate;
mod model;
mod piece;
mod slot;

use std::sync::Arc;

use api::{Endpoint, Request as Parsed, Tokenizing, Tokens};
use axum::http::{Method, StatusCode};
use fleet::{ActiveRequest, Cause, RequestSize};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use home::Target;
use models::Task;
use serde_json::{Value, json};

use engine::Fault;
use piece::{Limits, Piece};

use super::clock::Phase;
use super::{AnswerEnd, Exchange, Interrupt};
use crate::failure::Failure;
use crate::request::Request;
use crate::text::escape_controls;

/// A request that has a place in a VM's queue.
struct Session<'a> {
    exchange: &'a mut Exchange,
    name: &'a str,
    queued: fleet::Request,
    limits: Limits,
    slots: usize,
    streams: bool,
    /// Set for a batch whose texts the gateway tokenises.
    tokenizing: Option<Tokenizing>,
}

pub(super) async fn answer(
    exchange: &mut Exchange,
    request: &Request,
    target: &Target,
) -> Result<AnswerEnd, Interrupt> {
    let (name, tenant) = (target.name(), exchange.account.caller().tenant());
    check_task(exchange.route, target)?;
    let history = exchange.state.responses.of(tenant.clone());
    let mut parsed = request.for_vm(name, history, &mut exchange.memory).await?;
    if let (Parsed::Chat(chat, _) | Parsed::CountTokens(chat), Some(system)) =
        (&mut parsed, &target.environment.system)
    {
        chat.default_system(system);
    }

    let refused = |refusal| Failure::refused(name, refusal);
    let queued = exchange
        .state
        .fleet
        .enqueue(target, tenant.clone())
        .map_err(refused)?;
    exchange.account.clock.enter(Phase::Start);
    let capacity = exchange
        .reply
        .wait(queued.ready())
        .await?
        .map_err(refused)?;
    let limits = Limits {
        tenant,
        ctx: capacity.ctx as usize,
        takes_media: target.model.projector.is_some(),
    };
    let mut session = Session {
        exchange,
        name,
        queued,
        limits,
        slots: capacity.parallel.into(),
        streams: request.streams,
        tokenizing: None,
    };
    let json = match parsed {
        Parsed::Chat(chat, writer) => return session.chat(chat, writer).await,
        Parsed::Completions(completions, writer) => {
            return session.complete(completions, writer).await;
        }
        Parsed::Batch(batch) => return session.batch(batch).await,
        Parsed::CountTokens(chat) => {
            let (chat, ctx) = (session.fit(chat).await?, session.limits.ctx);
            let body = move || chat.body(0, ctx).into();
            let counted = session
                .query("/v1/chat/completions/input_tokens", body)
                .await?;
            json!({"input_tokens": counted["input_tokens"]})
        }
        Parsed::Tokenize(body) => session.tokenize(body).await?,
    };
    session.exchange.reply.name(name);
    let write = move || escape_controls(json.to_string().into());
    Ok(AnswerEnd::Whole(
        session.exchange.memory.blocking_if_large(write).await,
    ))
}

fn check_task(route: Endpoint, target: &Target) -> Result<(), Failure> {
    if route.task().is_none_or(|task| target.serves(task)) {
        return Ok(());
    }
    let (name, task, path) = (target.name(), target.model.task, route.path());
    let own = match task {
        Task::Generation => Endpoint::Chat,
        Task::Embedding => Endpoint::Embeddings,
        Task::Reranking => Endpoint::Rerank,
    };
    let message = format!(
        "{name} is a model for {task}, so it answers {}, and not {path}",
        own.path()
    );
    Err(Failure::new(StatusCode::BAD_REQUEST, "wrong_task", message))
}

type PendingHead = BoxFuture<'static, Result<net::Response, String>>;

impl Session<'_> {
    /// Waits for the piece's turn. It is sent when the head of its answer is asked for.
    async fn admit(&mut self, mut piece: Piece) -> Result<(ActiveRequest, PendingHead), Interrupt> {
        self.exchange.account.clock.enter(Phase::Queue);
        let admitted = self
            .exchange
            .reply
            .wait(self.queued.admit(piece.size, piece.slot.take()))
            .await?;
        let (active, stream) = admitted.map_err(|refusal| Failure::refused(self.name, refusal))?;
        self.exchange.account.clock.enter(Phase::Prompt);
        let (path, body) = (piece.path, piece.into_body(active.slot()));
        let method = if body.is_empty() {
            Method::GET
        } else {
            Method::POST
        };
        Ok((active, net::unix::send(stream, method, path, body).boxed()))
    }

    /// Runs a piece that generates nothing. That is short, and cannot be stopped, so it runs to its end.
    async fn fetch(&mut self, piece: Piece) -> Result<Value, Interrupt> {
        let RequestSize {
            computes,
            text_bytes,
            ..
        } = piece.size;
        let (active, head) = self.admit(piece).await?;
        let answer = self
            .exchange
            .reply
            .wait_ignoring_client(engine::whole(head, Arc::clone(active.vm())))
            .await?;
        let input = answer
            .as_ref()
            .ok()
            .and_then(|(json, _)| json["usage"]["prompt_tokens"].as_u64());
        let tokens = Tokens {
            input: input.unwrap_or(0).min(u32::MAX.into()),
            ..Tokens::default()
        };
        let answer = match answer {
            Ok(answer) => Ok(answer),
            Err(fault) => Err(self.explain(fault).await),
        };
        if computes {
            let mut total = self.exchange.account.tokens();
            total += tokens;
            self.exchange.account.set_tokens(total);
            // A piece that has failed has no count, and yet must not leave its device time to others.
            let input = input.unwrap_or(text_bytes as u64 / 4);
            self.finish(active, Tokens { input, ..tokens });
        }
        let (json, bytes) = answer?;
        // The numbers of a batch are counted apart, and its JSON is soon gone.
        self.exchange
            .memory
            .grow(if computes { 0 } else { bytes })?;
        Ok(json)
    }

    async fn tokenize(&mut self, body: Value) -> Result<Value, Interrupt> {
        let Some(tokenizer) = self.tokenizer() else {
            return self.query(Endpoint::Tokenize.path(), || body).await;
        };
        self.limits.check_query(&body)?;
        let work = move || api::tokenize(&tokenizer, &body);
        Ok(self.exchange.memory.blocking(work).await)
    }

    /// Asks something that needs no slot.
    async fn query(
        &mut self,
        path: &'static str,
        body: impl FnOnce() -> Value + Send + 'static,
    ) -> Result<Value, Interrupt> {
        let limits = self.limits.clone();
        let piece = self
            .exchange
            .memory
            .blocking_if_large(move || limits.query(path, &body()))
            .await?;
        self.fetch(piece).await
    }

    /// Ends a piece that has computed `tokens`, and charges its device time.
    fn finish(&mut self, active: ActiveRequest, tokens: Tokens) {
        let [input, cached, output] = [tokens.input, tokens.cached, tokens.output]
            .map(|it| it.try_into().unwrap_or(u32::MAX));
        self.exchange
            .account
            .add_device_time(active.finish(input, cached, output));
    }

    async fn explain(&mut self, fault: Fault) -> Interrupt {
        match fault {
            Fault::Reported(status, body) => {
                self.exchange.reply.name(self.name);
                engine::failure(self.name, status, &body, self.limits.ctx).into()
            }
            Fault::Lost(symptom) => {
                let cause = self.queued.vm().exit_reason().await;
                Failure::vm(self.name, cause.unwrap_or(Cause::public(symptom))).into()
            }
        }
    }

    fn malformed_answer(&self) -> Interrupt {
        Failure::vm(self.name, Cause::public(engine::MALFORMED.into())).into()
    }
}
