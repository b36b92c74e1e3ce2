//! A hostile guest, for the `device` target and for the tool that records its seeds.
//!
//! An input is a [`Case`]: a graph, and what to do with it. [`mutate()`] changes one in ways that
//! tend to pass the checker, and a [`Guest`] plays it against a real session.

mod case;
mod guest;
mod model;
mod mutate;
mod pool;
mod work;

use std::path::PathBuf;

pub use case::{Case, Entry};
pub use guest::Guest;
pub use mutate::{mutate, use_packed_weight};
pub use pool::Pool;
pub use work::{signature, work};

pub fn engine() -> PathBuf {
    std::env::var_os("NEARMETAL_TEST_ENGINE")
        .expect("NEARMETAL_TEST_ENGINE names an engine's folder; fuzz/run sets it")
        .into()
}
