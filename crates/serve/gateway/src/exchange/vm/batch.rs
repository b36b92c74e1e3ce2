//! Embeds or ranks many inputs, a few at a time.

use std::ops::Range;

use api::{Batch, Endpoint, Tokenizing};
use models::TooLong;

use super::{AnswerEnd, Interrupt, Session};
use crate::failure::Failure;
use crate::text::escape_controls;

/// The most inputs in a piece, and their most bytes, for each group of slots. A longer input is alone.
const PIECE_INPUTS: usize = 16;
const PIECE_BYTES: usize = 4 << 10;
/// The slots in a group. They share their batches, so a larger piece would only keep other clients waiting.
const GROUP_SLOTS: usize = 4;

impl Session<'_> {
    pub(super) async fn batch(
        &mut self,
        mut batch: Box<dyn Batch>,
    ) -> Result<AnswerEnd, Interrupt> {
        if batch.has_tokens() {
            batch.check_tokens(&self.vocabulary().await?)?;
        }
        let tokenizer = self.tokenizer().filter(|_| batch.use_token_ids());
        self.tokenizing = tokenizer.map(|tokenizer| Tokenizing {
            tokenizer,
            ctx: self.limits.ctx,
            may_cut: batch.may_truncate(),
        });
        let (sizes, mut start) = (batch.sizes(), 0);
        while start < sizes.len() {
            let inputs = start..start + piece_length(&sizes[start..], self.slots);
            self.compute_all(&mut *batch, inputs.clone()).await?;
            if start == 0 {
                self.exchange.memory.grow(batch.answer_bytes()?)?;
            }
            start = inputs.end;
        }
        let tokens = self.exchange.account.tokens().input;
        let write = move || escape_controls(batch.finish(tokens).into());
        Ok(AnswerEnd::Whole(
            self.exchange.memory.blocking_if_large(write).await,
        ))
    }

    /// Computes the inputs together, or one by one if any is too long: llama-server's error does not say which.
    async fn compute_all(
        &mut self,
        batch: &mut dyn Batch,
        inputs: Range<usize>,
    ) -> Result<(), Interrupt> {
        if inputs.len() > 1 {
            match self.compute(batch, inputs.clone()).await {
                Err(interrupt) if interrupt.is_too_long() => {}
                done => return done,
            }
        }
        for input in inputs {
            self.compute_one(batch, input).await?;
        }
        Ok(())
    }

    async fn compute_one(&mut self, batch: &mut dyn Batch, input: usize) -> Result<(), Interrupt> {
        loop {
            let mut failure = match self.compute(batch, input..input + 1).await {
                Err(Interrupt::Failed(failure)) => failure,
                done => return done,
            };
            let Some((tokens, ctx)) = failure.details.overflow else {
                return Err(failure.into());
            };
            if !batch.truncate(input, tokens, ctx) {
                failure.message = format!(
                    "{}[{input}]: {}, or set truncate",
                    batch.field(),
                    failure.message
                );
                return Err(failure.into());
            }
        }
    }

    async fn compute(
        &mut self,
        batch: &mut dyn Batch,
        inputs: Range<usize>,
    ) -> Result<(), Interrupt> {
        let (mut route, mut body) = (self.exchange.route, batch.body(inputs.clone()));
        if let Some(tokenizing) = self.tokenizing.clone() {
            let ids = self
                .exchange
                .memory
                .blocking(move || tokenizing.apply(body));
            let too_long = |it: TooLong| Failure::too_long(it.tokens, it.is_exact, it.room);
            (route, body) = (Endpoint::Embeddings, ids.await.map_err(too_long)?);
        }
        let piece = self.limits.batch(route.path(), &body, inputs.len())?;
        let answer = self.fetch(piece).await?;
        self.exchange.reply.name(self.name);
        batch
            .accept(answer, inputs.len())
            .ok_or_else(|| self.malformed_answer())
    }
}

/// How many of the inputs with these sizes go in the next piece.
fn piece_length(sizes: &[usize], slots: usize) -> usize {
    let (groups, mut bytes) = (slots.div_ceil(GROUP_SLOTS), 0);
    let fits = |size: &&usize| {
        bytes += **size;
        bytes <= PIECE_BYTES * groups
    };
    sizes
        .iter()
        .take(PIECE_INPUTS * groups)
        .take_while(fits)
        .count()
        .max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_is_bounded_in_inputs_and_in_bytes_and_is_never_empty() {
        assert_eq!(piece_length(&[3; 100], 1), PIECE_INPUTS);
        assert_eq!(piece_length(&[1500; 100], 8), 5);
        assert_eq!(piece_length(&[1 << 20, 3], 1), 1);
    }
}
