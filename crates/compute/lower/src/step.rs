//! A step: the tokens that one VM wants decoded, and the rows of its KV cache that each attends to.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::{CheckedModel, Mismatch, need};

const MAX_ROWS: u32 = 1 << 24;
const MAX_KEYS: u32 = 1 << 22;
/// The most multiply-adds of one token's attention: twice those of a 405B model at a depth of 128k.
const MAX_MULTIPLY_ADDS: u64 = 1 << 39;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub cache: Cache,
    pub sequences: Vec<Sequence>,
}

/// A KV cache in a buffer: for each layer a table of keys and then one of values, with a row of F16 for each cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cache {
    pub offset: u64,
    /// The bytes from one table to the next.
    pub pitch: u64,
    pub rows: u32,
}

/// Tokens that each attend to a prefix of one list of rows. So there is no mask.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    /// The list, as runs of consecutive rows.
    pub rows: Vec<Range<u32>>,
    pub tokens: Vec<Token>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub word: u32,
    /// It is only ever an angle.
    pub position: i32,
    /// The row that takes its key and its value.
    pub row: u32,
    /// The length of the prefix that it attends to.
    pub keys: u32,
    pub has_output: bool,
}

/// A step of which every word is in its model's vocabulary, and every row in its buffer.
#[derive(Debug)]
pub struct CheckedStep {
    step: Step,
    buffer: Range<u64>,
}

/// Some consecutive tokens of one sequence of a checked step. A pass computes pieces from any VMs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Piece<'a> {
    /// The addresses of the cache's buffer, on the hardware that computes.
    pub buffer: Range<u64>,
    pub cache: Cache,
    rows: &'a [Range<u32>],
    /// There is at least one.
    pub tokens: &'a [Token],
}

impl Step {
    pub const MAX_TOKENS: usize = 4096;

    /// Checks the step for a cache in the buffer at these addresses.
    pub fn check(self, model: &CheckedModel, buffer: Range<u64>) -> Result<CheckedStep, Mismatch> {
        let Cache {
            offset,
            pitch,
            rows,
        } = self.cache;
        let (table, size) = (
            2 * model.heads.kv_width() * u64::from(rows),
            buffer.end - buffer.start,
        );
        let end = || {
            let before_last = pitch.checked_mul(2 * model.layers.len() as u64 - 1)?;
            before_last.checked_add(offset)?.checked_add(table)
        };
        let is_inside = rows <= MAX_ROWS && table <= pitch && end().is_some_and(|end| end <= size);
        need(is_inside, "a KV cache that is outside its buffer")?;
        let is_aligned = (buffer.start | offset | pitch).is_multiple_of(16);
        need(is_aligned, "a KV cache that is not aligned to 16 bytes")?;
        let count = self.tokens().count();
        need(
            (1..=Self::MAX_TOKENS).contains(&count),
            "no token, or over 4,096",
        )?;
        for sequence in &self.sequences {
            let is_inside = |run: &Range<u32>| run.start < run.end && run.end <= rows;
            need(
                sequence.rows.iter().all(is_inside),
                "keys outside its KV cache",
            )?;
            let listed: usize = sequence.rows.iter().map(Range::len).sum();
            let most = u32::try_from(listed)
                .unwrap_or(u32::MAX)
                .min(rows)
                .min(MAX_KEYS);
            need(!sequence.tokens.is_empty(), "a sequence without tokens")?;
            for token in &sequence.tokens {
                let is_known = u64::from(token.word) < model.embeddings.rows;
                need(is_known, "a word outside the vocabulary")?;
                need(token.row < rows, "a token outside its KV cache")?;
                need(
                    (1..=most).contains(&token.keys),
                    "a token with no keys, or too many",
                )?;
                let is_bounded =
                    model.attention_multiply_adds(token.keys.into()) <= MAX_MULTIPLY_ADDS;
                need(is_bounded, "a token whose attention is too much work")?;
                let may_have = model.output.is_some() || !token.has_output;
                need(may_have, "an output that its model lacks")?;
            }
        }
        Ok(CheckedStep { step: self, buffer })
    }

    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.sequences.iter().flat_map(|it| &it.tokens)
    }

    pub fn outputs(&self) -> usize {
        self.tokens().filter(|it| it.has_output).count()
    }
}

impl CheckedStep {
    pub fn step(&self) -> &Step {
        &self.step
    }

    /// The pieces that have the step's tokens with these numbers.
    pub fn pieces(&self, numbers: Range<usize>) -> impl Iterator<Item = Piece<'_>> {
        let mut end = 0;
        self.step.sequences.iter().filter_map(move |sequence| {
            let start = end;
            end += sequence.tokens.len();
            let part = numbers.start.max(start)..numbers.end.min(end);
            (!part.is_empty()).then(|| Piece {
                buffer: self.buffer.clone(),
                cache: self.step.cache,
                rows: &sequence.rows,
                tokens: &sequence.tokens[part.start - start..part.end - start],
            })
        })
    }
}

impl Piece<'_> {
    /// The most keys that any of the tokens has.
    pub fn keys(&self) -> u32 {
        self.tokens.iter().map(|it| it.keys).max().unwrap_or(0)
    }

    /// The rows of the first keys, as far as those are consecutive.
    pub fn first_run(&self) -> Range<u32> {
        let Range { start, end } = self.rows[0];
        start..end.min(start + self.keys())
    }

    /// The row of each key from number `first` on.
    pub fn rows(&self, first: u32) -> impl Iterator<Item = u32> {
        let all = self.rows.iter().cloned().flatten();
        all.take(self.keys() as usize).skip(first as usize)
    }

    /// The bytes of KV cache that the piece reads in each layer.
    pub fn layer_bytes(&self, model: &CheckedModel) -> u64 {
        4 * model.heads.kv_width() * u64::from(self.keys())
    }
}
