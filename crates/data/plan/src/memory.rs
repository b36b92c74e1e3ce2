//! The memory that a VM takes once its contexts are full. Pages count when they are touched, and
//! the constants are fitted to the proportional set sizes of real VMs.

use serde::Serialize;

use crate::profile::{Role, Weight};
use crate::{CHECKPOINTS, DriverKind, GpuMemory, GpuSplit, MIB, ModelProfile, Setup, to_bytes};

/// The memory of llama-server, without its tokenizer.
const SERVER: f64 = 14.0 * MIB;
const DEVICE: f64 = 24.0 * MIB;
const EXECUTOR: f64 = 12.0 * MIB;
/// The memory of QEMU, the code that it has translated, and the guest's kernel and image.
const VIRTUAL_MACHINE: f64 = 310.0 * MIB;
/// The bytes of one token or merge in the tokenizer's tables.
const TOKENIZER_ENTRY: f64 = 230.0;
const HUGE_PAGE: f64 = 2.0 * MIB;

/// The rule of thumb for a macOS guest, which holds a copy of the model and is never ballooned.
const MAC_GUEST_BASE: f64 = 8e9;
const MAC_GUEST_COPIES: f64 = 1.5;

/// A memory estimate. The fields are for one VM unless they say otherwise.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Memory {
    /// The size of the model's files.
    pub weights_bytes: u64,
    /// Repacked copies beside the weights. With our device most copies replace their originals.
    pub repacked_bytes: u64,
    /// One VM's KV cache, with full contexts.
    pub kv_bytes: u64,
    /// One VM's activations and attention mask.
    pub compute_bytes: u64,
    /// The guest's memory, or without a VM, that of the processes.
    pub guest_bytes: u64,
    /// The host memory of all the VMs, with what they share counted once.
    pub host_bytes: u64,
    /// The part of `host_bytes` that is taken before the first request.
    pub host_idle_bytes: u64,
    /// The part of `host_bytes` that another VM of the model shares: the mapped files, and any executor.
    pub host_shared_bytes: u64,
    /// The GPU memory of all the VMs, if there is a GPU. Unified memory is in `host_bytes` too.
    #[serde(rename = "card_bytes")]
    pub gpu_bytes: Option<u64>,
    /// The share of the weights and the KV cache that is on the GPU.
    #[serde(rename = "card_share")]
    pub gpu_share: Option<f64>,
    /// Whether the VMs share an executor, and so each pass over the weights.
    pub shares_passes: bool,
}

impl Memory {
    /// Estimates the memory of `vms` VMs.
    pub fn new(model: &ModelProfile, setup: &Setup, vms: u16, gpu: Option<GpuMemory>) -> Self {
        let (vms, weights) = (f64::from(vms), model.bytes());
        let kv = model.total(|it| it.kv_bytes(setup));
        let compute = model.total(|it| compute(it, setup));
        let guest = guest(model, setup);

        let gpu = gpu.filter(|_| setup.driver != DriverKind::Lume);
        let split = gpu.map(|gpu| GpuSplit::of_each(model, setup, gpu, vms));
        let further_on_gpu = split.and_then(|it| it.further_bytes);
        let shares_passes = gpu.map_or(setup.shares_passes(model, false), |gpu| {
            further_on_gpu.is_some() && !gpu.is_unified
        });
        let gpu_share = split.map(|split| split.share);
        let on_host = 1.0 - gpu_share.unwrap_or(0.0);
        let (draft, draft_repacked) = model
            .draft()
            .map_or((0.0, 0.0), |it| (it.bytes(), repacked(it, setup)));
        let repacked = on_host * repacked(model, setup);
        // An executor has the GPU's one context, and a pass's intermediates.
        let (context, executor, compute_on_host) = match (shares_passes, gpu) {
            (true, Some(gpu)) => (0.0, gpu.context(), 0.0),
            (true, None) => (0.0, EXECUTOR, 0.0),
            (false, _) => (gpu.map_or(0.0, GpuMemory::context), 0.0, compute),
        };
        let saved: f64 = model.layers.iter().map(|it| it.checkpoint(setup)).sum();
        let checkpoints = saved * f64::from(setup.parallel) * f64::from(CHECKPOINTS);
        let growing =
            checkpoints + on_host * kv + if on_host > 0.0 { compute_on_host } else { 0.0 };
        // A projector or an adapter is read into each VM's own memory, where the rest is mapped. Another
        // VM of the model may have another draft model, so that counts as the VM's own too.
        let unshared = model.uploaded_bytes + draft;
        let unified = gpu.filter(|it| it.is_unified).zip(split);
        let (mapped, own) = match unified {
            // Metal takes all pages of its buffers as it allocates them.
            Some((gpu, split)) => (weights - unshared, split.buffer_bytes + gpu.scratch()),
            None => {
                let table = split.map_or(0.0, |split| split.share * split.table_bytes);
                (table + on_host * (weights - unshared), on_host * unshared)
            }
        };
        let own = own + guest + context + on_host * draft_repacked;
        let (shared, idle, growing) = match setup.driver {
            DriverKind::Lume => (0.0, guest, 0.0),
            // Native llama-server repacks for itself, and clears its KV cache as it starts.
            DriverKind::Native => (
                mapped,
                own + repacked + on_host * kv,
                growing - on_host * kv,
            ),
            DriverKind::Qemu | DriverKind::Process => (mapped + repacked + executor, own, growing),
        };
        Self {
            weights_bytes: to_bytes(weights),
            repacked_bytes: to_bytes(repacked),
            kv_bytes: to_bytes(kv),
            compute_bytes: to_bytes(compute),
            guest_bytes: to_bytes(guest),
            host_bytes: to_bytes(shared + vms * (idle + growing)),
            host_idle_bytes: to_bytes(shared + vms * idle),
            host_shared_bytes: to_bytes(shared),
            gpu_bytes: gpu.zip(split).map(|(gpu, split)| {
                let scratch = unified.map_or(0.0, |_| gpu.scratch());
                let first = split.gpu_bytes + gpu.context() + scratch;
                to_bytes(first + (vms - 1.0) * further_on_gpu.unwrap_or(first))
            }),
            shares_passes,
            gpu_share,
        }
    }
}

fn repacked(model: &ModelProfile, setup: &Setup) -> f64 {
    let is_copied = |weight: &&Weight| setup.repacks && weight.is_repacked(setup);
    let (copied, plain): (Vec<_>, Vec<_>) = model.weights.iter().partition(is_copied);
    let bytes = |weights: &[&Weight]| weights.iter().fold(0.0, |sum, it| sum + it.bytes);
    match setup.driver {
        DriverKind::Lume => 0.0,
        // The native loader reads the whole file in, and keeps it mapped.
        DriverKind::Native => bytes(&copied),
        // An original is mapped only to gather rows from, or in a huge page with a plain neighbour.
        DriverKind::Qemu | DriverKind::Process => {
            let tied = copied.iter().find(|weight| weight.role == Role::Tied);
            let edges = plain.len() as f64 * HUGE_PAGE;
            (tied.map_or(0.0, |tied| tied.bytes) + edges).min(bytes(&copied))
        }
    }
}

/// A batch's activations at their peak, in the feed-forward step, and its attention mask.
fn compute(model: &ModelProfile, setup: &Setup) -> f64 {
    let batch = f64::from(setup.batch.min(setup.ctx));
    batch * (4.0 * (3.0 * model.hidden + 4.0 * model.width) + mask_row(model, setup))
}

fn mask_row(model: &ModelProfile, setup: &Setup) -> f64 {
    if model.width == 0.0 {
        0.0
    } else {
        2.0 * f64::from(setup.ctx)
    }
}

fn guest(model: &ModelProfile, setup: &Setup) -> f64 {
    let server = SERVER + model.total(|it| it.token_entries) * TOKENIZER_ENTRY;
    let inputs = f64::from(setup.batch.min(setup.ctx)) * mask_row(model, setup);
    match setup.driver {
        DriverKind::Lume => MAC_GUEST_COPIES * model.bytes() + MAC_GUEST_BASE,
        DriverKind::Qemu => VIRTUAL_MACHINE + DEVICE + server + inputs,
        DriverKind::Process => DEVICE + server + inputs,
        DriverKind::Native => server,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;

    fn on_mac(gibibytes: u64, model_bytes: u64, driver: DriverKind, vms: u16) -> Memory {
        let (model, gpu) = (
            ModelProfile::of_size(model_bytes),
            GpuMemory::of_mac(gibibytes << 30),
        );
        Memory::new(&model, &Setup::new(driver, 4096), vms, Some(gpu))
    }

    #[test]
    fn metal_takes_the_weights_from_the_host_once_for_all_vms() {
        for driver in [DriverKind::Qemu, DriverKind::Native] {
            let [one, three] = [1, 3].map(|vms| on_mac(16, 10 * GB, driver, vms));
            assert_eq!((one.host_shared_bytes, one.repacked_bytes), (10 * GB, 0));
            let own = one.host_bytes - 10 * GB;
            assert_eq!(own, one.guest_bytes + (192 << 20));
            assert_eq!(three.host_bytes, 10 * GB + 3 * own);
            assert_eq!(three.gpu_bytes, Some(10 * GB + 3 * (192 << 20)));
            assert_eq!((three.gpu_share, three.shares_passes), (Some(1.0), false));
        }
    }

    #[test]
    fn layers_past_metals_working_set_stay_on_the_cpu_and_still_count() {
        assert_eq!(on_mac(8, 5 * GB, DriverKind::Qemu, 1).gpu_share, Some(1.0));
        let split = on_mac(16, 13 * GB, DriverKind::Qemu, 1);
        assert!(split.gpu_share < Some(1.0) && split.host_bytes > 13 * GB);
        assert!(split.gpu_bytes <= Some((16 << 30) / 3 * 2));
    }
}
