//! What `ps` says of a VM.

use std::sync::atomic::Ordering;
use std::time::Duration;

use control::Meter;
use serde::Serialize;

use crate::drivers::Accel;
use crate::snapshot::Manifest;
use crate::vm::State;
use crate::{DriverKind, Kernels, Vm};

/// A row of `nearmetal ps`.
#[derive(Debug, Default, Serialize)]
pub struct Status {
    pub name: String,
    pub model: String,
    pub driver: DriverKind,
    pub accel: Accel,
    /// Whose kernels it runs, once it has started.
    pub kernels: Option<Kernels>,
    /// The instruction set of ours.
    pub instructions: Option<&'static str>,
    pub state: &'static str,
    /// Requests that it is answering.
    pub active: usize,
    /// Requests that wait for it.
    pub queued: usize,
    pub guest_memory_bytes: Option<u64>,
    pub device_seconds: Option<f64>,
    pub pids: Vec<u32>,
    pub error: Option<String>,
    pub device: Option<Meter>,
    /// It came from a snapshot, and did not boot.
    pub resumed: bool,
    /// Weights that the host has taken back since it read them.
    pub paged_out_bytes: u64,
    pub warnings: Vec<String>,
}

impl Status {
    pub(crate) fn suspended(manifest: Manifest) -> Option<Self> {
        let guest = manifest.state?.guest;
        Some(Self {
            name: manifest.target,
            model: manifest.model,
            accel: guest.accel,
            kernels: Some(guest.kernels),
            state: "suspended",
            ..Self::default()
        })
    }
}

impl Vm {
    /// `None` once it has been stopped.
    pub fn status(&self) -> Option<Status> {
        let state = self.state.borrow().clone();
        let (facts, meter) = (self.facts.get(), self.meter());
        let (active, leases) = {
            let demand = self.demand();
            (demand.shares.len(), demand.leases)
        };
        Some(Status {
            name: self.target.name().into(),
            model: self.target.model.name.clone(),
            driver: self.target.settings.driver,
            accel: facts.map(|facts| facts.accel).unwrap_or_default(),
            kernels: facts.map(|facts| facts.kernels),
            instructions: facts.and_then(|facts| Some(facts.kernels.instruction_set()?.name())),
            state: match state {
                State::Starting => "starting",
                State::Running => "running",
                State::NoRoom(_) | State::Failed(_) => "failed",
                State::Stopped => return None,
            },
            active,
            queued: leases - active,
            guest_memory_bytes: facts.and_then(|facts| facts.guest_memory),
            device_seconds: meter.map(|meter| Duration::from_nanos(meter.busy_ns).as_secs_f64()),
            pids: self.group.pids(),
            error: state.cause(),
            device: meter,
            resumed: facts.is_some_and(|facts| facts.is_resumed),
            paged_out_bytes: self.paged_out.load(Ordering::Relaxed),
            warnings: self.warnings().clone(),
        })
    }
}
