//! Turns a decoder's inputs into steps. The rows of its mask become lists of the rows that tokens attend to.

use std::ops::Range;

use check::to_usize;

use super::Decoder;
use crate::model::{Mismatch, need};
use crate::step::{Sequence, Step, Token};

/// The runs of rows after which a step is ended, so that it fits in a message.
const MAX_RUNS: usize = 1 << 17;
/// The keys that are compared at once.
const BLOCK: usize = 64;

/// An element of the mask, as F16.
type Half = [u8; 2];
const OPEN: Half = [0; 2];
const HIDDEN: Half = 0xfc00u16.to_ne_bytes();

/// The bytes of a decoder's inputs, whose indices have passed their check. Those that it lacks are empty.
#[derive(Clone, Copy, Debug)]
pub struct InputBytes<'a> {
    pub words: &'a [u8],
    pub positions: &'a [u8],
    pub rows: &'a [u8],
    pub mask: &'a [u8],
    pub cells: &'a [u8],
    pub picks: &'a [u8],
}

impl InputBytes<'_> {
    /// For each row of the results, the number of its token.
    pub fn picks(&self) -> impl Iterator<Item = usize> {
        (self.picks.as_chunks().0.iter()).map(|&it| u32::from_ne_bytes(it) as usize)
    }
}

impl Decoder {
    /// The steps that compute the tokens, in order. None has over `max_outputs`, which is at least 1.
    pub fn steps(&self, inputs: InputBytes, max_outputs: usize) -> Result<Vec<Step>, Mismatch> {
        let (batch, word) = (&self.batch, |bytes: &[u8], at: usize| {
            bytes.as_chunks::<4>().0[at]
        });
        let (keys, per_sequence) = (
            to_usize(batch.mask.layout.ne[0]),
            to_usize(batch.per_sequence),
        );
        let masks = Vec::from_iter(inputs.mask.as_chunks().0.chunks(keys));
        let mut has_output = vec![false; masks.len()];
        inputs.picks().for_each(|token| has_output[token] = true);

        let mut steps = Steps::default();
        for (number, &mask) in masks.iter().enumerate() {
            let stream = number / per_sequence;
            let row_of = |key: usize| {
                let listed =
                    || u32::try_from(i32::from_ne_bytes(word(inputs.cells, stream * keys + key)));
                let cell = batch.cells.map_or(key.try_into(), |_| listed()).ok()?;
                let first = batch.first_row + stream as u64 * batch.sequence_rows;
                u32::try_from(first + u64::from(cell)).ok()
            };
            let is_full = steps.tokens == Step::MAX_TOKENS
                || steps.runs > MAX_RUNS
                || (has_output[number] && steps.outputs == max_outputs);
            if number == 0 || is_full {
                steps.begin(self);
            }
            let follows = number % per_sequence > 0 && steps.tokens > 0;
            let before = follows
                .then(|| masks[number - 1])
                .filter(|it| only_opens(it, mask));
            let row = u64::from_ne_bytes(inputs.rows.as_chunks().0[number]);
            let token = Token {
                word: u32::from_ne_bytes(word(inputs.words, number)),
                position: i32::from_ne_bytes(word(inputs.positions, number)),
                row: row.try_into().unwrap_or(u32::MAX),
                keys: 0,
                has_output: has_output[number],
            };
            steps.add(token, before, mask, row_of)?;
        }
        Ok(steps.all)
    }
}

#[derive(Default)]
struct Steps {
    all: Vec<Step>,
    /// What the last step has so far.
    tokens: usize,
    runs: usize,
    outputs: usize,
}

impl Steps {
    fn begin(&mut self, decoder: &Decoder) {
        (self.tokens, self.runs, self.outputs) = (0, 0, 0);
        self.all.push(Step {
            cache: decoder.cache.1,
            sequences: Vec::new(),
        });
    }

    /// Adds a token to the sequence of the token that had the mask `before`, or else to a new one.
    fn add(
        &mut self,
        mut token: Token,
        before: Option<&[Half]>,
        mask: &[Half],
        row_of: impl Fn(usize) -> Option<u32>,
    ) -> Result<(), Mismatch> {
        let sequences = &mut self.all.last_mut().expect("a step has begun").sequences;
        sequences.extend(before.is_none().then(Sequence::default));
        let Sequence { rows, tokens } = sequences.last_mut().expect("a sequence has begun");
        token.keys = tokens.last().map_or(0, |it| it.keys);
        for (key, element) in changes(before, mask) {
            need(
                element == OPEN,
                "a mask of other values than 0 and minus infinity",
            )?;
            let Some(row) = row_of(key) else { continue };
            token.keys += 1;
            match rows.last_mut() {
                Some(Range { end, .. }) if *end == row => *end += 1,
                _ => {
                    rows.push(row..row.saturating_add(1));
                    self.runs += 1;
                }
            }
        }
        need(token.keys > 0, "a token that attends to nothing")?;
        self.tokens += 1;
        self.outputs += usize::from(token.has_output);
        tokens.push(token);
        Ok(())
    }
}

fn only_opens(before: &[Half], mask: &[Half]) -> bool {
    changes(Some(before), mask).all(|(_, element)| element != HIDDEN)
}

/// The keys at which `mask` differs from `before`, or from a mask that hides all, with their elements.
fn changes(before: Option<&[Half]>, mask: &[Half]) -> impl Iterator<Item = (usize, Half)> {
    let blocks = (0..).step_by(BLOCK).zip(mask.chunks(BLOCK));
    let pairs = blocks.map(move |(start, block)| {
        let earlier = before.map_or(&[HIDDEN; BLOCK][..], |it| &it[start..]);
        (start, block, &earlier[..block.len()])
    });
    (pairs.filter(|(_, block, earlier)| block != earlier)).flat_map(|(start, block, earlier)| {
        let elements = (start..).zip(block.iter().zip(earlier));
        elements.filter_map(|(key, (now, then))| (now != then).then_some((key, *now)))
    })
}
