//! Time per token = bytes read / (bandwidth × efficiency × (1 − tax)) + a fixed cost.
//!
//! Arithmetic keeps a CPU's efficiency under 1. It differs between weight types and grows with the
//! tokens in a step, so there the efficiency is worked out for each model.

use crate::profile::Weight;
use crate::{Machine, ModelProfile, Processor, Setup, Source};

/// The arithmetic for a byte of the KV cache and each head that reads it, where Q4_K's is 1.
const CACHE_WORK: f64 = 1.0;
/// Our kernels' arithmetic for each further token of a step, where the first one's is 1. A weight is unpacked once for several tokens.
const OWN_BATCH_WORK: f64 = 0.5;

/// Our kernels' arithmetic that does not overlap with reading a weight, where the engine's is 1.
const OWN_WORK: f64 = 0.2;

/// What each further token adds to a step of our GPU kernels, up to 8 tokens. From there on each adds twice that.
const GPU_BATCH_TIME: f64 = 0.07;

/// What each further slot adds to a step's fixed cost. Most of a guest's work for it overlaps with the device's.
const SLOT_COST: f64 = 0.1;

/// An emulated guest's own work for a token. A quick device waits for that, however much of it overlaps.
const EMULATED_TOKEN_SECONDS: f64 = 1e-3;

/// The cost of a layer's small ops and thread barriers. It shows in models under 1B.
const LAYER_WORK: f64 = 2.5e6;

/// One decode step, which yields a token for each of its streams.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DecodeStep {
    streams: f64,
    /// Whether our GPU kernels would run it.
    is_covered: bool,
    pub bytes: f64,
    /// The step's arithmetic, as the bytes of Q4_K weights that take as long.
    pub work: f64,
}

impl DecodeStep {
    pub fn new(model: &ModelProfile, setup: &Setup, depth: u32, streams: u16) -> Self {
        let streams = f64::from(streams);
        let (mut bytes, mut work) = (0.0, LAYER_WORK * model.blocks as f64);
        for weight in &model.weights {
            bytes += model.read(weight, streams);
            let tokens = match weight.has_own_kernel(setup) {
                true => 1.0 + OWN_BATCH_WORK * (streams - 1.0),
                false => streams,
            };
            work += model.read(weight, 1.0) * work_per_byte(weight, setup) * tokens;
        }
        for layer in &model.layers {
            let read = layer.read(setup, depth.into()) * streams;
            bytes += read;
            work += read * layer.query_heads * CACHE_WORK;
        }
        Self {
            streams,
            is_covered: setup.runs_own_kernels(model, true),
            bytes: bytes.max(1.0),
            work,
        }
    }

    pub fn efficiency(&self, machine: &Machine) -> f64 {
        let usual = machine.efficiency;
        if machine.has_card() && self.is_covered {
            let further = self.streams - 1.0 + (self.streams - 8.0).max(0.0);
            return usual.value / (1.0 + GPU_BATCH_TIME * further);
        }
        if machine.processor != Processor::Cpu || usual.source == Source::Given {
            return usual.value;
        }
        1.0 / (1.0 + (1.0 / usual.value - 1.0) * self.work / self.bytes)
    }

    /// The seconds that the step spends reading, while `vms` share the machine and each has
    /// `gpu_share` of its model on a GPU.
    pub fn read_seconds(&self, machine: &Machine, vms: u16, gpu_share: Option<f64>) -> f64 {
        let rate = machine.bandwidth.value * self.efficiency(machine);
        let cpu_share = 1.0 - gpu_share.unwrap_or(1.0);
        let per_byte = (1.0 - cpu_share) / rate + cpu_share / Machine::cpu_layer_rate();
        self.bytes * per_byte * f64::from(vms) / (1.0 - machine.tax.value)
    }
}

/// The seconds that a step spends outside the device, for a guest that decodes in `slots` at once.
pub(crate) fn fixed_seconds(machine: &Machine, slots: u16) -> f64 {
    machine.fixed_ms.value / 1000.0 * (1.0 + SLOT_COST * (f64::from(slots) - 1.0))
}

/// The shortest step that such a guest keeps up with.
pub(crate) fn guest_seconds(machine: &Machine, slots: u16) -> f64 {
    match machine.emulates_guest {
        true => EMULATED_TOKEN_SECONDS * f64::from(slots),
        false => 0.0,
    }
}

/// The arithmetic for a byte of `weight`. Fitted on an AVX-512 CPU, with repacking where possible.
fn work_per_byte(weight: &Weight, setup: &Setup) -> f64 {
    let ggml_work = match weight.tensor_type.name {
        "Q4_K" | "F32" | "BF16" => 1.0,
        "Q6_K" | "Q8_0" | "IQ4_NL" => 1.1,
        "Q4_0" | "Q5_K" | "F16" | "IQ4_XS" | "MXFP4" => 1.25,
        // Q5_0, Q5_1, and the types of under four bits.
        _ => 2.0,
    };
    ggml_work
        * if weight.has_own_kernel(setup) {
            OWN_WORK
        } else {
            1.0
        }
}
