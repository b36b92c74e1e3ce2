//! What a model needs, and how fast it will be. `docs/planning.md` explains the arithmetic.
//!
//! A model's [`Anatomy`], a VM's [`Setup`] and a [`Machine`] make a [`Plan`]. Headers are
//! untrusted, so sizes are computed in floating point, where no figure can overflow.

#![forbid(unsafe_code)]

mod anatomy;
mod calibration;
mod forecast;
mod guest;
mod hardware;
mod kv_cache;
mod memory;
mod pressure;
mod quantization;
mod room;
mod setup;
mod speed;
mod split;
pub mod units;

pub use anatomy::Anatomy;
pub use calibration::{Calibration, Calibrations, Observation};
pub use forecast::{Alternative, Batched, Claim, Limit, Load, Plan};
pub use guest::{Allowance, guest_bytes};
pub use hardware::{Figure, Hardware, Machine, Processor, Source};
pub use memory::Memory;
pub use pressure::Pressure;
pub use quantization::gets_more_bits;
pub use room::Room;
pub use setup::{Runner, Setup};
pub use split::Split;

/// The earlier states of a recurrent or sliding-window model that a slot keeps in guest memory.
pub const CHECKPOINTS: u16 = 4;

const MIB: f64 = (1 << 20) as f64;

/// Rounds a size to whole bytes, and saturates.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
fn to_bytes(bytes: f64) -> u64 {
    bytes.round() as u64
}
