//! What `ps` says of a VM. The gateway writes this type, and its clients read it.

use control::{Kernels, Meter, Sharing};
use home::DriverKind;
use serde::{Deserialize, Serialize};
use vmm::snapshot::Manifest;
use vmm::{Accel, ExecutorStatus};

use crate::vm::{State, Vm};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase", const_into_str)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Starting,
    Running,
    Suspended,
    Failed,
    #[default]
    Stopped,
}

/// A row of `nearmetal ps`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub model: String,
    pub driver: DriverKind,
    /// What runs the guest's CPU. `vz` is Lume's.
    pub accel: Accel,
    /// Whose kernels the VM runs, once it has started. `auto` is ours.
    pub kernels: Option<Kernels>,
    /// The instruction set of our kernels, if they run.
    pub instructions: Option<String>,
    /// Why the engine's kernels run on a GPU, or unasked on the CPU, if they do.
    pub kernels_reason: Option<String>,
    /// Whether the VM shares passes, once it has started.
    pub executor: Option<Sharing>,
    /// Why the VM is private.
    pub executor_reason: Option<String>,
    /// The executor that computes for the VM, if one does. Its process is not among `pids`.
    pub executor_process: Option<ExecutorStatus>,
    #[serde(rename = "state")]
    pub phase: Phase,
    /// The requests that are being answered.
    pub active: usize,
    /// The requests that wait.
    pub queued: usize,
    /// The tokens of context for each request. The VM's log says why.
    pub ctx: Option<u32>,
    /// The number of slots.
    pub parallel: Option<u16>,
    /// The tokens of active requests in a running VM's KV cache.
    pub kv_cache_active_tokens: Option<u64>,
    /// The tokens that free slots keep there.
    pub kv_cache_idle_tokens: Option<u64>,
    /// The prompts that are cached outside the slots, in memory or on disk.
    pub cached_prompts: usize,
    /// The size of those prompts.
    pub prompt_cache_bytes: u64,
    /// The guest's RAM, if the driver has a guest.
    pub guest_memory_bytes: Option<u64>,
    /// The time that the device has worked, if the driver has our device.
    pub device_seconds: Option<f64>,
    /// The VM's own processes on the host.
    pub pids: Vec<u32>,
    /// The cause of a failure.
    pub error: Option<String>,
    /// The device's counters.
    pub device: Option<Meter>,
    /// Whether the VM came from a snapshot, and did not boot.
    pub resumed: bool,
    /// Weights that a host under memory pressure has taken back since the VM read them.
    pub paged_out_bytes: u64,
    /// What the user should know, such as a snapshot that was passed over.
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
            ctx: guest.capacity.map(|it| it.ctx),
            parallel: guest.capacity.map(|it| it.parallel),
            phase: Phase::Suspended,
            ..Self::default()
        })
    }
}

impl Vm {
    /// The VM's row. It blocks while a process is being started or killed.
    pub fn status(&self) -> Status {
        let (state, info, meter) = (
            self.state.borrow().clone(),
            self.instance.info(),
            self.instance.meter(),
        );
        let (active, requests) = {
            let demand = self.demand();
            (demand.computing.len(), demand.requests())
        };
        let cached = self.serving.get().map(|it| it.prompts.size());
        let (cached_prompts, prompt_cache_bytes) = cached.unwrap_or_default();
        let serving = self.serving.get().filter(|_| state == State::Running);
        let in_slots = serving.map(|it| {
            let slots = it.slots.lock();
            (slots.active_tokens(), slots.idle_tokens())
        });
        let (kv_cache_active_tokens, kv_cache_idle_tokens) = in_slots.unzip();
        let is_moved = meter.is_some_and(|it| it.graphs_moved > 0);
        let moved = || {
            is_moved.then(|| {
                "it has graphs that the executor cannot run; `nearmetal logs` says why".into()
            })
        };
        let executor_reason = info.and_then(|info| info.private_reason.clone().or_else(moved));
        Status {
            executor: info.map(|_| {
                executor_reason
                    .as_ref()
                    .map_or(Sharing::Shared, |_| Sharing::Private)
            }),
            executor_reason,
            executor_process: self.instance.executor(),
            name: self.target.id(),
            model: self.target.model.name.clone(),
            driver: self.target.settings.driver,
            accel: info.map(|info| info.accel).unwrap_or_default(),
            kernels: info.map(|info| info.kernels),
            instructions: info.and_then(|info| info.instructions.clone()),
            kernels_reason: info.and_then(|info| info.kernels_reason.clone()),
            phase: match state {
                State::Starting => Phase::Starting,
                State::Running => Phase::Running,
                State::NoRoom(_) | State::Failed(_) => Phase::Failed,
                State::Stopped => Phase::Stopped,
            },
            active,
            queued: requests - active,
            ctx: self.capacity().map(|it| it.ctx),
            parallel: self.capacity().map(|it| it.parallel),
            kv_cache_active_tokens,
            kv_cache_idle_tokens,
            cached_prompts,
            prompt_cache_bytes,
            guest_memory_bytes: info.and_then(|info| info.guest_memory),
            device_seconds: meter.map(|meter| meter.busy_ns as f64 / 1e9),
            pids: self.instance.pids(),
            error: state.cause().map(|cause| cause.full),
            device: meter,
            resumed: info.is_some_and(|info| info.is_resumed),
            paged_out_bytes: self.instance.paged_out(),
            warnings: self.instance.log().warnings(),
        }
    }
}
