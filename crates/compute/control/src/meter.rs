//! What the device has done for its guest, counted on the host.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use wire::channel::Pause;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A device's counters, kept at the start of a file where its supervisor can read them.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[serde(default)]
#[repr(C)]
pub struct Meter {
    pub requests: u64,
    pub replies: u64,
    pub graphs_defined: u64,
    pub graphs_run: u64,
    /// Tensor data from the guest, which does not include weights.
    pub bytes_written: u64,
    /// Queries answered with no, which leave a node to the guest's own CPU.
    pub ops_declined: u64,
    /// The device's working time, with the VM's part of its executor's.
    pub busy_ns: u64,
    /// The part of `busy_ns` spent on graphs that are larger than a step of decoding.
    pub prompt_ns: u64,
    /// The tokens of those graphs.
    pub prompt_tokens: u64,
    /// Time that the device had work and waited for its turn. It is not in `busy_ns`.
    pub waiting_ns: u64,
    /// The part of `busy_ns` spent on checking graphs and indices.
    pub checking_ns: u64,
    /// The guest's own time between a reply and its next request, idle time included, less what the
    /// device spent meanwhile on speculation.
    pub guest_ns: u64,
    /// The rest of the time between a reply and the next request: both doorbells.
    pub transport_ns: u64,
    /// Bytes of weights, KV cache and inputs that graphs have read. The VMs of a pass divide its weights.
    pub bytes_read: u64,
    /// Steps of graphs that our kernels have run.
    pub kernel_steps: u64,
    /// Steps that were left to the engine's kernels.
    pub engine_steps: u64,
    /// Graphs that were in a pass with another VM's.
    pub graphs_shared: u64,
    /// Graphs that the executor could not run, and that the device ran on the CPU.
    pub graphs_moved: u64,
    /// Graphs that ran speculatively.
    pub graphs_guessed: u64,
    /// Speculative graphs that the guest then requested.
    pub guesses_kept: u64,
    #[serde(skip)]
    pub is_speculating: u64,
    #[serde(skip)]
    pub is_waiting: u64,
}

impl Meter {
    /// The most tokens of a graph that counts as a step of decoding. Up to here, each costs little more than one.
    pub const STEP_TOKENS: u64 = 16;

    /// Reads the counters, which are all zero until the device has had a request.
    pub fn read(file: &File) -> Self {
        let mut meter = Self::default();
        file.read_exact_at(meter.as_mut_bytes(), 0)
            .map(|()| meter)
            .unwrap_or_default()
    }

    pub fn is_busy(&self) -> bool {
        self.requests != self.replies || self.is_speculating != 0
    }

    pub fn publish(&self, file: &File) -> io::Result<()> {
        file.write_all_at(self.as_bytes(), 0)
    }

    /// Whether the device has work, but has to wait for its turn.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting != 0
    }

    pub fn publish_waiting(file: &File, is_waiting: bool) -> io::Result<()> {
        let at = std::mem::offset_of!(Self, is_waiting) as u64;
        file.write_all_at(u64::from(is_waiting).as_bytes(), at)
    }

    pub fn add_busy(&mut self, since: Instant, waited: Duration, is_prompt: bool) {
        let busy = nanoseconds(since.elapsed().saturating_sub(waited));
        self.busy_ns += busy;
        self.prompt_ns += if is_prompt { busy } else { 0 };
        self.waiting_ns += nanoseconds(waited);
    }

    pub fn add_checking(&mut self, since: Instant) {
        self.checking_ns += nanoseconds(since.elapsed());
    }

    pub fn add_pause(&mut self, pause: Pause, busy: Duration) {
        let idle = (pause.other_side + pause.transport).saturating_sub(busy);
        let guest = pause.other_side.saturating_sub(busy);
        self.guest_ns += nanoseconds(guest);
        self.transport_ns += nanoseconds(idle.saturating_sub(guest));
    }
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
