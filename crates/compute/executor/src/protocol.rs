//! The messages between a device and its executor: a list of commands, and then one reply.
//!
//! They are in postcard's encoding. Bulk bytes lie beside them, in the mailbox's data area.

use std::ops::{AddAssign, Range};
use std::time::Duration;

use lower::Model;
use lower::model::Heads;
use lower::step::Step;
use serde::{Deserialize, Serialize};

/// The longest message, and the size of the data area.
pub const MESSAGE_BYTES: usize = (4 << 20) - 4096;
pub const DATA_BYTES: usize = 12 << 20;

/// The most buffers and plans of one VM. It needs one of each for its model, and for a draft model.
pub const MAX_BUFFERS: usize = 16;
pub const MAX_PLANS: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Answered with [`Answer::Gpu`], or with nothing on a CPU.
    Describe,
    /// Makes a buffer of zeros. Answered with its number, or with nothing if there is no room.
    Allocate {
        size: usize,
    },
    Free {
        buffer: usize,
    },
    /// Copies from the data area, at `from`.
    Write {
        to: Span,
        from: usize,
    },
    /// Copies to the data area, at `to`.
    Read {
        from: Span,
        to: usize,
    },
    /// Sets at most [`DATA_BYTES`] to one value.
    Fill {
        to: Span,
        value: u8,
    },
    /// Zeroes a whole buffer.
    Clear {
        buffer: usize,
    },
    /// Copies at most [`DATA_BYTES`] between spans that do not overlap.
    Copy {
        from: Span,
        to: Span,
    },
    /// Answered with the parts of a buffer that may hold anything but zeros.
    Touched {
        buffer: usize,
    },
    /// Answered with the plan's number, or with why it cannot run.
    Plan(Box<Model>),
    /// Computes a step, with the KV cache in `buffer`. Its outputs are left at the start of the data area.
    Step {
        plan: usize,
        buffer: usize,
        step: Step,
    },
    /// Rotates a table's keys once more, each cell's by its own position. Only a GPU does this.
    Shift {
        keys: Span,
        heads: Box<Heads>,
        positions: Vec<i32>,
    },
}

/// Bytes of one of the VM's own buffers. There is no way to name another VM's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub buffer: usize,
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    #[default]
    Nothing,
    Gpu {
        name: String,
        free: u64,
        total: u64,
    },
    Number(usize),
    /// It completes the words "it has".
    Declined(String),
    Runs(Vec<Range<usize>>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    /// The last command's answer. After an error the executor forgets the VM.
    pub outcome: Result<Answer, String>,
    pub charge: Charge,
}

/// A VM's part of the executor's work.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Charge {
    pub time: Duration,
    /// Its own KV cache, and its part of the weights.
    pub bytes_read: u64,
    /// Whether a step was in a pass with another VM's.
    pub has_shared: bool,
}

impl AddAssign for Charge {
    fn add_assign(&mut self, other: Self) {
        self.time += other.time;
        self.bytes_read += other.bytes_read;
        self.has_shared |= other.has_shared;
    }
}
