//! Terminal output: the log, progress bars, and untrusted text made safe.

#![forbid(unsafe_code)]

mod log;
mod progress;
mod table;
mod text;

pub use log::init_log;
pub use progress::{LARGE_BYTES, Progress};
pub use table::align;
pub use text::{one_line, printable, printable_json};
