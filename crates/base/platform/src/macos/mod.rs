pub mod cpu;
pub mod memory;
pub mod pages;
pub mod threads;

mod sysctl;

pub use crate::posix::{file, program, socket};
