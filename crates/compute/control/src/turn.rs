//! The messages between a device and the scheduler. A turn is a time slice on the CPU or the GPU.
//!
//! A device that has the hardware to itself gets a standing grant. It then only reports its turns
//! and never waits, until the grant is recalled.

use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// The length of a turn, up to the next preemption point. Starting its threads costs about 4 ms.
pub const TURN: Duration = Duration::from_millis(40);

/// The hardware that a turn is for. Each kind has a queue of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
pub enum Resource {
    Cpu,
    Gpu,
}

/// What is left of the graph that a device is about to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Work {
    pub bytes: u64,
    /// The tokens in the graph's batch. A few means decoding.
    pub tokens: u64,
}

/// What a device does after a [`TurnReport`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
pub enum Next {
    Idle,
    /// The device waits for a [`Grant`].
    Ask,
    /// The device goes on under its standing grant.
    Take,
}

/// A device's message. It ends the turn that the device had, if any.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TurnReport {
    /// The bytes that the device read in that turn.
    pub spent: u64,
    pub next: Next,
    pub resource: Resource,
    pub work: Work,
}

/// The scheduler's message, which allows a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Grant {
    /// The bytes after which the turn ends early.
    pub bytes: u64,
    /// The most threads that the device may compute on.
    pub threads: u64,
}

impl Grant {
    /// Allows this turn and all later ones.
    pub const STANDING: Self = Self {
        bytes: u64::MAX,
        threads: u64::MAX,
    };
    /// Allows this turn, whatever it reads.
    pub const TURN: Self = Self {
        bytes: u64::MAX - 1,
        ..Self::STANDING
    };
    /// Allows no turn, and only takes a standing grant back.
    pub const RECALL: Self = Self {
        bytes: 0,
        threads: 0,
    };
}
