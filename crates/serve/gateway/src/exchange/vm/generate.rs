//! Generates text: one piece for each choice of each prompt, one after another.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use api::{Chat, Completions, Endpoint, Event, Options, Passes, Tokens, Writer};
use fleet::ActiveRequest;
use futures_util::StreamExt;
use ledger::Outcome;
use serde_json::Value;

use super::engine::{self, EventStream, Fault};
use super::piece::Piece;
use super::{AnswerEnd, Interrupt, Session, slot};
use crate::text::escape_controls;

/// The time for counting a request's tokens when the gateway is about to end.
const SHUTDOWN_COUNT_TIMEOUT: Duration = Duration::from_secs(2);

/// One piece's place in its request.
struct Choice<'a> {
    index: usize,
    options: &'a Options,
    /// Whether this is the first piece with its prompt. Only that one is charged for the prompt.
    is_first: bool,
    /// Takes llama-server's event, and gives those for the client. With `Break`, the piece is cancelled.
    filter: Filter<'a>,
}

type Filter<'a> = &'a mut (dyn FnMut(Event, &mut Vec<Event>) -> ControlFlow<()> + Send);

/// The tokens of a request: those of its earlier pieces, and those of the one that runs.
struct Tally {
    earlier: Tokens,
    piece: Tokens,
    /// Whether the piece's last event has come.
    is_final: bool,
}

impl Session<'_> {
    pub(super) async fn chat(
        &mut self,
        chat: Chat,
        writer: Box<dyn Writer>,
    ) -> Result<AnswerEnd, Interrupt> {
        self.exchange.writer = Some(writer);
        self.exchange.memory.grow(chat.stored_bytes)?;
        self.check_biases(&chat.options).await?;
        let mut chat = Arc::new(self.fit(chat).await?);
        for index in 0..chat.options.choices {
            while let Err(interrupt) = self.chat_choice(&chat, index).await {
                if !(interrupt.is_too_long() && Arc::get_mut(&mut chat).is_some_and(Chat::truncate))
                {
                    return Err(interrupt);
                }
            }
        }
        Ok(self.conclude().await)
    }

    async fn chat_choice(&mut self, chat: &Arc<Chat>, index: usize) -> Result<(), Interrupt> {
        let mut passes = Passes::new(chat, index);
        while !passes.is_done() {
            let (shared, limits) = (Arc::clone(chat), self.limits.clone());
            let prepare = move || {
                let body = passes.next_body(&shared, limits.ctx);
                limits
                    .generation(Endpoint::Chat.path(), &body)
                    .map(|piece| (passes, piece))
            };
            let piece;
            (passes, piece) = self.exchange.memory.blocking_if_large(prepare).await?;
            let (options, is_first) = (&chat.options, passes.is_first());
            let filter = &mut |event, out: &mut _| passes.feed(chat, event, out);
            self.generate(
                piece,
                Choice {
                    index,
                    options,
                    is_first,
                    filter,
                },
            )
            .await?;
        }
        if let Some(text) = passes.into_formatted() {
            let chat = Arc::clone(chat);
            self.exchange
                .memory
                .blocking(move || chat.validate(&text))
                .await?;
        }
        Ok(())
    }

    pub(super) async fn complete(
        &mut self,
        completions: Completions,
        writer: Box<dyn Writer>,
    ) -> Result<AnswerEnd, Interrupt> {
        self.exchange.writer = Some(writer);
        self.check_biases(&completions.options).await?;
        let (completions, path) = (Arc::new(completions), self.exchange.route.path());
        if completions.prompts.len() > 1 {
            self.check_prompts(&completions).await?;
        }
        let choices = completions.options.choices;
        for index in 0..completions.prompts.len() * choices {
            let (shared, limits) = (Arc::clone(&completions), self.limits.clone());
            let prepare = move || {
                limits.generation(
                    path,
                    &shared.body(index / choices, index % choices, limits.ctx),
                )
            };
            let piece = self.exchange.memory.blocking_if_large(prepare).await?;
            let filter = &mut |event, out: &mut Vec<_>| {
                out.push(event);
                ControlFlow::Continue(())
            };
            let (options, is_first) = (&completions.options, index % choices == 0);
            self.generate(
                piece,
                Choice {
                    index,
                    options,
                    is_first,
                    filter,
                },
            )
            .await?;
        }
        Ok(self.conclude().await)
    }

    /// Finds what is plainly wrong with any prompt of a list, before the first is computed and charged.
    async fn check_prompts(&mut self, completions: &Arc<Completions>) -> Result<(), Interrupt> {
        let vocabulary = match completions.prompts.iter().any(Value::is_array) {
            true => Some(self.vocabulary().await?),
            false => None,
        };
        let (completions, limits) = (Arc::clone(completions), self.limits.clone());
        let check = move || {
            completions.prompts.iter().try_for_each(|prompt| {
                vocabulary
                    .iter()
                    .try_for_each(|it| it.check_prompt(prompt))?;
                limits.check_prompt(prompt)
            })
        };
        Ok(self.exchange.memory.blocking_if_large(check).await?)
    }

    async fn check_biases(&mut self, options: &Options) -> Result<(), Interrupt> {
        if let Some(biases) = options.biases() {
            self.vocabulary().await?.check_biases(biases)?;
        }
        Ok(())
    }

    /// Runs one piece. However that ends, the piece is charged, and nothing of it is left running.
    async fn generate(&mut self, piece: Piece, mut choice: Choice<'_>) -> Result<(), Interrupt> {
        let (active, head) = self.admit(piece).await?;
        // After the wait, in which an earlier request may have ended a VM.
        let is_unbounded = choice.options.has_unbounded_grammar();
        if is_unbounded {
            self.exchange.memory.quota().check_grammar()?;
        }
        let mut events = engine::events(head, active.vm().clone());
        let mut tally = Tally {
            earlier: self.exchange.account.tokens(),
            piece: Tokens::default(),
            is_final: false,
        };
        let end = self
            .relay(&active, &mut events, &mut choice, &mut tally)
            .await;
        if !tally.is_final {
            let mut stopping = pin!(slot::stop(&active, events, &mut tally.piece));
            if self
                .exchange
                .reply
                .wait_ignoring_client(&mut stopping)
                .await
                .is_err()
            {
                drop(tokio::time::timeout(SHUTDOWN_COUNT_TIMEOUT, stopping).await);
            }
        }
        if is_unbounded && active.vm().has_failed() {
            self.exchange.memory.quota().note_grammar_fault();
        }
        self.exchange
            .account
            .set_tokens(tally.total(choice.is_first));
        self.finish(active, tally.piece);
        end
    }

    /// Passes a piece's events on.
    async fn relay(
        &mut self,
        active: &ActiveRequest,
        events: &mut EventStream,
        choice: &mut Choice<'_>,
        tally: &mut Tally,
    ) -> Result<(), Interrupt> {
        // A whole answer says nothing until its end, and its VM may not last that long.
        let first = self
            .exchange
            .reply
            .wait(slot::watch_until(active, &mut tally.piece, events.next()))
            .await?;
        let (mut next, mut is_decoding, mut passed) = (first, false, Vec::new());
        loop {
            let ended = || Err(Fault::Lost("its stream ended before its answer did".into()));
            let (mut event, bytes) = match next.unwrap_or_else(ended) {
                Ok(event) => event,
                Err(fault) => return Err(self.explain(fault).await),
            };
            tally.is_final = event.is_last();
            event.count(&mut tally.piece);
            active.report_tokens(tally.piece.input + tally.piece.output);
            let account = &mut self.exchange.account;
            account.set_tokens(tally.total(choice.is_first));
            if event.is_output() && !std::mem::replace(&mut is_decoding, true) {
                let now = Instant::now();
                account.begin_decoding(
                    event
                        .decode_time()
                        .and_then(|time| now.checked_sub(time))
                        .unwrap_or(now),
                );
            }
            self.exchange.reply.name(self.name);
            // Of a stream only the text is kept, but for a response, which ends with all that it has had.
            let is_kept = !self.streams || self.exchange.route == Endpoint::Responses;
            self.exchange.memory.grow(if is_kept && event.is_large() {
                bytes
            } else {
                event.text_bytes()
            })?;
            choice.options.trim(&mut event);
            let flow = (choice.filter)(event, &mut passed);
            self.send(choice.index, &mut passed).await?;
            if tally.is_final || flow.is_break() {
                return Ok(());
            }
            next = self.exchange.reply.wait(events.next()).await?;
        }
    }

    async fn send(&mut self, choice: usize, events: &mut Vec<Event>) -> Result<(), Interrupt> {
        let (writer, mut out) = (
            self.exchange.writer.as_mut().expect("it is set first"),
            Vec::new(),
        );
        events
            .drain(..)
            .for_each(|event| writer.write(choice, event, &mut out));
        match self.streams {
            true => self.exchange.reply.send(escape_controls(out.into())).await,
            false => Ok(()),
        }
    }

    async fn conclude(&mut self) -> AnswerEnd {
        let (mut writer, tokens) = (
            self.exchange.writer.take().expect("it is set first"),
            self.exchange.account.tokens(),
        );
        let write = move || {
            let mut out = Vec::new();
            writer.finish(tokens, &mut out);
            escape_controls(out.into())
        };
        let bytes = self.exchange.memory.blocking_if_large(write).await;
        if self.streams {
            AnswerEnd::Events(bytes, Outcome::Ok)
        } else {
            AnswerEnd::Whole(bytes)
        }
    }
}

impl Tally {
    fn total(&self, has_prompt: bool) -> Tokens {
        let mut total = self.earlier;
        total += if has_prompt {
            self.piece
        } else {
            Tokens {
                output: self.piece.output,
                ..Tokens::default()
            }
        };
        total
    }
}
