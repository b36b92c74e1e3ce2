//! The part of the macOS implementation that needs only POSIX, so that Linux can test it.

pub mod file;
pub mod program;
pub mod socket;
