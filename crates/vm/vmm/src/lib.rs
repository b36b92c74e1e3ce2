//! One VM. It is made from a plain description, a [`home::Target`], and knows of no other VM,
//! though it may share an executor with some.
//!
//! An [`Instance`] starts its processes through one of the [`drivers`], watches them, and saves and
//! stops them. Whatever the driver, llama-server then answers on a Unix socket.

#![forbid(unsafe_code)]

pub mod accel;
mod arguments;
mod coverage;
mod default_model;
pub mod drivers;
mod engines;
mod error;
mod executors;
mod fit;
pub mod flags;
mod footprint;
pub mod gpu;
mod instance;
mod integrity;
mod launch;
mod log;
mod origin;
mod placement;
mod prepare;
mod process;
mod redact;
mod server;
mod slots;
pub mod snapshot;
mod socket;
mod stop_signal;
mod tools;
mod watchdog;
pub mod weights;
mod worker;

pub use accel::Accel;
pub use default_model::{DEFAULT_MODEL, default_model};
pub use drivers::{SaveOptions, Saved};
pub use engines::engine;
pub use error::{Error, LumeError, SnapshotError};
pub use executors::ExecutorStatus;
pub use footprint::{Footprint, Footprints, ModelSize, Reason};
pub use instance::{Instance, create};
pub use integrity::ChangedFile;
pub use launch::{BootInfo, OnFailure, Source, StartOptions};
pub use log::Log;
pub use prepare::{check, prepare, warn_of_missing_protections};
pub use server::{MEDIA_BYTES, text_budget};
pub use slots::{SlotAction, SlotPort};
pub use tools::{check_arguments, pull};

/// Runs `work` off the runtime's one thread, which carries every stream's tokens.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task too.
        Err(_) => std::future::pending().await,
    }
}
