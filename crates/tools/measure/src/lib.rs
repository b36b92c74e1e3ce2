//! The VM's tax, measured.
//!
//! [`bench`] times two sides in turn, at the client, and [`compare`] reads two results of
//! `llama-bench`. `docs/bench.md` describes the method.

#![deny(unsafe_code)]

mod bench;
mod breakdown;
mod calibrate;
mod compare;
mod completion;
mod error;
mod html;
mod local;
mod plot;
#[allow(unsafe_code)]
mod probe;
mod prompts;
mod remote;
mod report;
mod rounds;
mod sampler;
mod several;
mod side;
mod stats;
mod synthetic;
mod system;
mod table;
mod threads;
mod trial;

pub use bench::{Subject, Workload, bench};
pub use compare::compare;
pub use error::Error;
pub use local::{Local, native_settings};
pub use probe::read_bandwidth;
pub use remote::Remote;
pub use report::{Report, Speeds};
pub use synthetic::Shape;
pub use synthetic::prune::prune_synthetic;
pub use system::{cpu_name, free_disk};
pub use trial::{Trial, Tried};
