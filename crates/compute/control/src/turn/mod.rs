//! The messages between a device and the scheduler. A turn is a time slice on the CPU or the GPU.
//!
//! An executor takes turns as one device. A device that has the hardware to itself gets a standing grant. It then only reports its turns
//! and never waits, until the grant is recalled.

mod client;

use std::ops::AddAssign;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

pub use self::client::Turns;

/// The length of a turn, up to the next preemption point. Starting its threads costs about 4 ms.
pub const TURN: Duration = Duration::from_millis(40);

/// How long the hardware is kept for a VM whose guest is most likely just choosing a token.
pub const ANTICIPATION: Duration = Duration::from_millis(10);

/// The hardware that a turn is for. Each kind has a queue of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
pub enum Resource {
    Cpu,
    Gpu,
}

/// What a VM is entitled to. An executor asks for the sum over the VMs that it has work from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Demand {
    pub shares: u64,
    pub threads: u32,
    /// The threads that it keeps however many others are busy, or 0.
    pub min_threads: u32,
}

impl AddAssign for Demand {
    fn add_assign(&mut self, other: Self) {
        self.shares += other.shares;
        self.threads += other.threads;
        self.min_threads += other.min_threads;
    }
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
    /// Only an executor's is heeded.
    pub demand: Demand,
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
