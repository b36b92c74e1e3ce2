//! The part of a Mac's answers that needs only POSIX, so that Linux can test it.

pub mod file;
pub mod program;
pub mod socket;
