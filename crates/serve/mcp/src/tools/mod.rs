//! The tools. The comments on them, and on their arguments, are what an agent reads.

mod chat;
mod report;
mod store;
mod text;
mod vms;

pub use store::Pull;
