//! Runs passes of a [`lower::Model`] on an NVIDIA GPU, with nothing but the driver.
//!
//! The kernels are in `kernels/`, and are compiled into this crate. Up to 16 tokens run in one
//! persistent kernel, and more in a kernel for each step. Both do the same arithmetic.

mod arguments;
mod context;
mod driver;
mod images;
mod limits;
mod module;
mod runner;
mod schedule;
mod tables;

pub use context::{Context, Memory, Pinned};
pub use driver::Error;
pub use images::Image;
pub use limits::{COLUMN_MULTIPLE, HEAD_WIDTHS, MAX_HEADS, check, check_heads, has_format};
pub use runner::Runner;
