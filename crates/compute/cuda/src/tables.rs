//! What the kernels are told of a pass's tokens: a [`Token`] for each, the groups of a prompt's attention, the
//! tokens that have outputs, and lists of rows. They are uploaded in one copy, in that order.

use lower::Piece;
use zerocopy::IntoBytes;

use crate::arguments::{
    Address, GROUP_TOKENS, Group, MAX_DECODE_TOKENS, SPAN, Token, count_ranges, narrow,
};

/// All that the launches need to know of the tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub tokens: u32,
    pub groups: u32,
    pub picks: u32,
    /// The ranges that the most keys are cut into.
    pub ranges: u32,
}

#[derive(Debug)]
pub struct Tables {
    pub shape: Shape,
    /// Each has the offset of its rows in place of their address.
    tokens: Vec<Token>,
    groups: Vec<Group>,
    picks: Vec<u32>,
    rows: Vec<i32>,
}

impl Shape {
    pub fn groups_at(self) -> u64 {
        u64::from(self.tokens) * size_of::<Token>() as u64
    }

    pub fn picks_at(self) -> u64 {
        self.groups_at() + u64::from(self.groups) * size_of::<Group>() as u64
    }

    fn rows_at(self) -> u64 {
        self.picks_at() + 4 * u64::from(self.picks)
    }
}

impl Tables {
    pub fn new(pieces: &[Piece]) -> Self {
        let count = narrow(pieces.iter().map(|it| it.tokens.len() as u64).sum());
        let (mut tokens, mut groups, mut picks, mut rows) = (vec![], vec![], vec![], vec![]);
        for piece in pieces {
            let new = match count {
                ..=MAX_DECODE_TOKENS => new_rows(pieces, piece),
                _ => Vec::new(),
            };
            let run = piece.first_run();
            let new_in_run = new.iter().map(|it| it.0).filter(|row| run.contains(row));
            let consecutive = new_in_run.min().unwrap_or(run.end) - run.start;
            let unlisted = consecutive - consecutive % SPAN;
            let list = (4 * rows.len() as u64).wrapping_sub(4 * u64::from(unlisted));
            let entry = |row: u32| {
                new.iter()
                    .rfind(|it| it.0 == row)
                    .map_or(row.cast_signed(), |it| it.1)
            };
            rows.extend(piece.rows(unlisted).map(entry));

            let first = narrow(tokens.len() as u64);
            let end = first + narrow(piece.tokens.len() as u64);
            groups.extend(
                (first..end)
                    .step_by(GROUP_TOKENS as usize)
                    .map(|first| Group {
                        first,
                        last: end.min(first + GROUP_TOKENS) - 1,
                    }),
            );
            for (number, token) in (first..).zip(piece.tokens) {
                picks.extend(token.has_output.then_some(number));
                tokens.push(Token {
                    cache: piece.buffer.start + piece.cache.offset,
                    pitch: piece.cache.pitch / 2,
                    rows: list,
                    consecutive,
                    first_row: run.start,
                    keys: token.keys,
                    row: token.row,
                    word: token.word,
                    position: token.position,
                });
            }
        }
        let shape = Shape {
            tokens: count,
            groups: narrow(groups.len() as u64),
            picks: narrow(picks.len() as u64),
            ranges: count_ranges(pieces.iter().map(Piece::keys).max().unwrap_or(0)),
        };
        Self {
            shape,
            tokens,
            groups,
            picks,
            rows,
        }
    }

    pub fn bytes(&self) -> usize {
        check::to_usize(self.shape.rows_at()) + self.rows.as_bytes().len()
    }

    /// The tables as they must be at the address `base`.
    pub fn at(mut self, base: Address) -> Vec<u8> {
        for token in &mut self.tokens {
            token.rows = token.rows.wrapping_add(base + self.shape.rows_at());
        }
        [
            self.tokens.as_bytes(),
            self.groups.as_bytes(),
            self.picks.as_bytes(),
            self.rows.as_bytes(),
        ]
        .concat()
    }
}

/// The rows of `piece`'s own cache that the decode kernel is yet to write, each with its `new_row` entry.
fn new_rows(pieces: &[Piece], piece: &Piece) -> Vec<(u32, i32)> {
    let tokens = pieces
        .iter()
        .flat_map(|it| it.tokens.iter().map(move |token| (it, token)));
    let is_own = |other: &Piece| (&other.buffer, other.cache) == (&piece.buffer, piece.cache);
    let own = (0..).zip(tokens).filter(|(_, (owner, _))| is_own(owner));
    own.map(|(number, (_, token))| (token.row, -2 - number))
        .collect()
}
