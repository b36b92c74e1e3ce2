//! Files of test cases, [`run`] on clones, and what makes an answer pass one.
//!
//! [`Suite::read`] takes JSONL or CSV as people and spreadsheets save them, and refuses what it
//! would have to guess. [`Case::judge`] says why an answer fails. `docs/eval.md` has the rules.

#![forbid(unsafe_code)]

mod case;
mod error;
mod expectation;
mod read;
mod run;
mod schema;

pub use case::Case;
pub use error::{Error, Fault, Problem};
pub use read::Suite;
pub use run::{Report, RunOptions, run, verdict};

pub const MAX_FILE_BYTES: u64 = 32 << 20;
pub const MAX_CASES: usize = 10_000;

const MAX_SHOWN_CHARS: usize = 200;

/// The start of `text`, quoted on one line, for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
