//! Each group of commands: its arguments, a call into a library, and its output.

pub mod clients;
pub mod evaluate;
pub mod install;
pub mod internal;
pub mod serving;
pub mod sizing;
pub mod store;
