//! What a model needs, and how fast it will be. `docs/reference/planning.md` explains the arithmetic.
//!
//! A model's [`ModelProfile`], a VM's [`Setup`] and a [`Machine`] make a [`Forecast`]. Headers are
//! untrusted, so sizes are computed in floating point, where no figure can overflow.

#![forbid(unsafe_code)]

mod calibration;
mod capacity;
mod coverage;
mod forecast;
mod gpu_memory;
mod guest;
mod hardware;
mod host_memory;
mod kv_cache;
mod memory;
mod pressure;
mod profile;
mod quantization;
mod setup;
mod sharing;
mod speed;
mod split;
pub mod units;

pub use calibration::{Calibration, Calibrations, Observation};
pub use capacity::Capacity;
pub use forecast::{Alternative, Batched, Bottleneck, Forecast, Load, SpeedCheck};
pub use gpu_memory::GpuMemory;
pub use guest::{RequestLimits, guest_bytes, guest_model_bytes};
pub use hardware::{Figure, KnownMachine, Machine, Processor, Source, WorkingSet};
pub use host_memory::HostMemory;
pub use memory::Memory;
pub use pressure::Pressure;
pub use profile::ModelProfile;
pub use quantization::gets_more_bits;
pub use setup::{DriverKind, Setup};
pub use split::GpuSplit;

/// The earlier states of a recurrent or sliding-window model that a slot keeps in guest memory.
pub const CHECKPOINTS: u16 = 4;

const MIB: f64 = (1 << 20) as f64;

/// Rounds a size to whole bytes, and saturates.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
fn to_bytes(bytes: f64) -> u64 {
    bytes.round() as u64
}
