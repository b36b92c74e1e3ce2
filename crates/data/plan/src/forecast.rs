//! The forecast, which is the JSON of `plan`: whether a model fits, its speed, and the bottleneck.

use serde::Serialize;

use crate::quantization::Recipe;
use crate::speed::{DecodeStep, fixed_seconds, guest_seconds};
use crate::{DriverKind, Machine, Memory, ModelProfile, Processor, Setup, to_bytes};

/// How the model will be used.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Load {
    /// The number of VMs, all decoding at once.
    pub vms: u16,
    /// The number of tokens in the context.
    pub depth: u32,
}

#[derive(Debug, Serialize)]
pub struct Forecast {
    /// Whether the VMs fit. `None` if the machine's memory is not known.
    pub fits: Option<bool>,
    #[serde(flatten)]
    pub memory: Memory,
    /// The speed of each VM while it answers one request.
    pub decode_tok_s: f64,
    /// The speed of all the VMs together.
    pub total_tok_s: f64,
    pub bytes_per_token: u64,
    /// The bytes that are read for a token of every VM.
    #[serde(skip)]
    bytes_per_round: f64,
    /// The machine's efficiency for this model.
    pub efficiency: f64,
    /// What limits the VMs.
    pub limit: Bottleneck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    Memory,
    #[serde(rename = "card_memory")]
    GpuMemory,
    DeviceMemory,
    Bandwidth,
    Compute,
    FixedCost,
}

/// One VM that decodes for several requests in each step, reading the weights once for them all.
#[derive(Debug, Serialize)]
pub struct Batched {
    pub parallel: u16,
    pub fits: Option<bool>,
    pub host_bytes: u64,
    pub each_tok_s: f64,
    pub total_tok_s: f64,
}

/// The same model at another quantisation.
#[derive(Debug, Serialize)]
pub struct Alternative {
    pub quantization: &'static str,
    pub fits: Option<bool>,
    pub weights_bytes: u64,
    pub host_bytes: u64,
    pub decode_tok_s: f64,
    pub recommended: bool,
}

/// A speed that someone has measured, and the bandwidth that it takes.
#[derive(Debug, Serialize)]
pub struct SpeedCheck {
    pub tok_s: f64,
    pub bytes_per_s: f64,
    pub bandwidth_used: f64,
    pub limit_tok_s: f64,
    pub possible: bool,
}

impl Forecast {
    pub fn new(model: &ModelProfile, setup: &Setup, machine: &Machine, load: Load) -> Self {
        let memory = Memory::new(model, setup, load.vms, machine.gpu());
        let alone = DecodeStep::new(model, setup, load.depth, 1);
        let (streams, turns) = if memory.shares_passes {
            (load.vms, 1)
        } else {
            (1, load.vms)
        };
        let step = DecodeStep::new(model, setup, load.depth, streams);
        let reading = step.read_seconds(machine, turns, memory.gpu_share);
        // The guests of a pass choose their tokens side by side, as far as there are cores.
        let at_once = streams.min(setup.threads).max(1);
        let fixed = fixed_seconds(machine, 1) * f64::from(streams) / f64::from(at_once);
        let guest = guest_seconds(machine, 1);
        let seconds = guest.max(reading + fixed);
        let efficiency = alone.efficiency(machine);
        let fits = fits(&memory, setup, machine);
        let limit = if is_over_quota(&memory, setup, machine)
            && fits_in_memory(&memory, machine) != Some(false)
        {
            Bottleneck::DeviceMemory
        } else if spills_to_cpu(&memory) && (fits == Some(true) || machine.memory.is_none()) {
            Bottleneck::GpuMemory
        } else if fits == Some(false) {
            Bottleneck::Memory
        } else if fixed > reading || guest > reading + fixed {
            Bottleneck::FixedCost
        } else if machine.processor == Processor::Cpu && efficiency < 0.5 {
            Bottleneck::Compute
        } else {
            Bottleneck::Bandwidth
        };
        Self {
            fits,
            memory,
            decode_tok_s: 1.0 / seconds,
            total_tok_s: f64::from(load.vms) / seconds,
            bytes_per_token: to_bytes(alone.bytes),
            bytes_per_round: step.bytes * f64::from(turns),
            efficiency,
            limit,
        }
    }
}

fn spills_to_cpu(memory: &Memory) -> bool {
    memory.gpu_share.is_some_and(|share| share < 1.0)
}

fn fits(memory: &Memory, setup: &Setup, machine: &Machine) -> Option<bool> {
    if is_over_quota(memory, setup, machine) {
        return Some(false);
    }
    fits_in_memory(memory, machine)
}

/// Whether a device on the CPU would refuse the buffers. By default it may have half of the host.
fn is_over_quota(memory: &Memory, setup: &Setup, machine: &Machine) -> bool {
    let quota = (setup.device_quota).or(machine.memory.map(|room| room.total_bytes / 2));
    matches!(setup.driver, DriverKind::Qemu | DriverKind::Process)
        && memory.gpu_share.is_none()
        && quota.is_some_and(|quota| memory.kv_bytes.saturating_add(memory.compute_bytes) > quota)
}

/// Whether the VMs fit in memory. If only the GPU's memory is known, all must fit on the GPU.
fn fits_in_memory(memory: &Memory, machine: &Machine) -> Option<bool> {
    let on_host = machine.memory.map(|room| memory.host_bytes <= room.free());
    let on_card = memory.gpu_share.filter(|_| machine.has_card());
    on_host.or(on_card.map(|_| !spills_to_cpu(memory)))
}

impl Batched {
    /// The forecast for all the VMs' requests in one VM. `None` if there is only one request.
    pub fn new(model: &ModelProfile, setup: &Setup, machine: &Machine, load: Load) -> Option<Self> {
        let parallel = setup.parallel.saturating_mul(load.vms);
        let setup = setup.with_slots(parallel);
        let memory = Memory::new(model, &setup, 1, machine.gpu());
        let step = DecodeStep::new(model, &setup, load.depth, parallel);
        let reading = step.read_seconds(machine, 1, memory.gpu_share);
        let seconds =
            guest_seconds(machine, parallel).max(reading + fixed_seconds(machine, parallel));
        (parallel > 1).then(|| Self {
            parallel,
            fits: fits(&memory, &setup, machine),
            host_bytes: memory.host_bytes,
            each_tok_s: 1.0 / seconds,
            total_tok_s: f64::from(parallel) / seconds,
        })
    }
}

impl Alternative {
    /// The forecast at each quantisation. Recommends the most accurate that fits, wholly on a GPU
    /// if any does, but never F16, which is barely better than Q8_0 and half as fast.
    pub fn all(model: &ModelProfile, setup: &Setup, machine: &Machine, load: Load) -> Vec<Self> {
        let plan = |recipe: Recipe| {
            (
                recipe.name,
                Forecast::new(&recipe.apply(model), setup, machine, load),
            )
        };
        let plans = Recipe::ALL.map(plan);
        let fitting = plans
            .iter()
            .filter(|(name, plan)| *name != "F16" && plan.fits == Some(true));
        let best = fitting.min_by_key(|(_, plan)| spills_to_cpu(&plan.memory));
        let describe = |(name, plan): &(&'static str, Forecast)| Self {
            quantization: name,
            fits: plan.fits,
            weights_bytes: plan.memory.weights_bytes,
            host_bytes: plan.memory.host_bytes,
            decode_tok_s: plan.decode_tok_s,
            recommended: best.is_some_and(|(best, _)| best == name),
        };
        plans.iter().map(describe).collect()
    }
}

impl SpeedCheck {
    /// Compares `tok_s`, the speed of each VM, with the machine's bandwidth.
    pub fn new(tok_s: f64, plan: &Forecast, machine: &Machine) -> Self {
        let bytes = plan.bytes_per_round;
        let limit_tok_s = machine.bandwidth.value / bytes;
        Self {
            tok_s,
            bytes_per_s: tok_s * bytes,
            bandwidth_used: tok_s / limit_tok_s,
            limit_tok_s,
            possible: tok_s <= limit_tok_s,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Source;

    /// One stream's speed and its limit, and the total speed of four slots, where a step reads for 0.1 ms.
    fn on_quick_device(fixed_ms: f64, emulates_guest: bool) -> (f64, Bottleneck, f64) {
        let machine = Machine {
            efficiency: Source::Given.of(1.0),
            fixed_ms: Source::Given.of(fixed_ms),
            emulates_guest,
            ..Machine::new(Processor::Unified, Source::Given.of(1e12))
        };
        let model = ModelProfile::of_size(100_000_000);
        let setup = Setup::new(DriverKind::Qemu, 4096).with_slots(4);
        let load = Load { vms: 1, depth: 0 };
        let one = Forecast::new(&model, &setup, &machine, load);
        let four = Batched::new(&model, &setup, &machine, load).unwrap();
        (
            one.decode_tok_s.round(),
            one.limit,
            four.total_tok_s.round(),
        )
    }

    #[test]
    fn an_emulated_guest_holds_back_a_quick_device_whatever_its_slots() {
        let free = (10_000.0, Bottleneck::Bandwidth, 40_000.0);
        assert_eq!(on_quick_device(0.0, false), free);
        let held = (1_000.0, Bottleneck::FixedCost, 1_000.0);
        assert_eq!(on_quick_device(0.0, true), held);
    }

    #[test]
    fn the_slots_of_a_step_share_most_of_its_fixed_cost() {
        let (one, _, four) = on_quick_device(3.0, false);
        assert_eq!((one, four), (323.0, 1_000.0));
    }
}
