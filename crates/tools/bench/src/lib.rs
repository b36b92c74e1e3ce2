//! A VM's speed against native's.
//!
//! [`run`] times two sides in turn, at the client, and [`compare`] reads two results of
//! `llama-bench`. `docs/reference/bench.md` describes the method.

#![forbid(unsafe_code)]

mod agents;
mod breakdown;
mod calibrate;
mod compare;
mod completion;
mod error;
mod html;
mod local;
mod machine;
mod plot;
mod prompts;
mod quick;
mod remote;
mod report;
mod retrieval;
mod rounds;
mod run;
mod sampler;
mod samples;
mod several;
mod side;
mod stats;
mod system;
mod table;

pub use compare::compare;
pub use error::Error;
pub use local::{Local, native_settings};
pub use machine::this_machine;
pub use quick::run_quick;
pub use remote::Remote;
pub use report::{Report, Speeds};
pub use retrieval::{RetrievalReport, run_retrieval};
pub use run::{Subject, run};
pub use samples::Workload;
pub use system::{cpu_name, kernel};
