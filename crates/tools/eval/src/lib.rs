//! Files of test cases, [`run`] on clones, and what makes an answer pass one.
//!
//! [`Suite::read`] takes JSONL or CSV as people and spreadsheets save them, and refuses what it
//! would have to guess. [`Case::judge`] says why an answer fails. `docs/reference/eval.md` has the rules.

#![forbid(unsafe_code)]

mod call;
mod case;
mod error;
mod exact_json;
mod expectation;
mod number;
mod read;
mod run;
mod schema;
mod text;

pub use call::Call;
pub use case::Case;
pub use error::{Error, Fault, Problem};
pub use read::Suite;
pub use run::{Report, RunOptions, run, verdict};
pub use text::excerpt;

pub const MAX_FILE_BYTES: u64 = 32 << 20;
pub const MAX_CASES: usize = 10_000;
/// The most calls of tools in an answer, or expected of one.
const MAX_CALLS: usize = 512;
