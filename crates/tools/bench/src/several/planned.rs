//! The forecast of `plan --vms N` for the run. It uses no calibration from the run itself.

use bandwidth::Probe;
use plan::{Batched, Calibrations, Forecast, GpuMemory, Load};
use serde::Serialize;

use crate::report::Conditions;
use crate::samples::SideInfo;
use crate::{Error, Local, machine};

/// The planner's figures. The speeds are `None` unless each VM has one client, which is
/// what plans are for.
#[derive(Debug, Serialize)]
pub struct Planned {
    pub total_tok_s: Option<f64>,
    pub one_vm_tok_s: Option<f64>,
    pub batched_tok_s: Option<f64>,
    /// The KV cache of one VM.
    pub kv_bytes: u64,
    /// The host memory of one VM, once its context is full.
    pub one_vm_bytes: u64,
    /// The same for all the VMs.
    pub host_bytes: u64,
    /// What each VM after the first adds to the GPU's memory.
    pub further_gpu_bytes: Option<u64>,
    /// The model of the earlier run that calibrated the planner.
    pub calibrated_with: Option<String>,
}

impl Planned {
    pub fn new(
        vm: &Local,
        side_info: &SideInfo,
        probe: &Probe,
        conditions: &Conditions,
    ) -> Result<Self, Error> {
        let (profile, setup) = vm.plan_inputs()?;
        let gpu = conditions.gpu.as_ref();
        let memory = |bytes| GpuMemory {
            bytes,
            is_unified: vm.has_unified_memory,
        };
        let gpu = gpu.map(|gpu| (gpu.name.clone(), memory(gpu.memory_bytes)));
        // A calibration file that cannot be read is as good as none, and `calibrated_with` shows that.
        let calibrations = Calibrations::load(&vm.fleet.home().dir).unwrap_or_default();
        let is_emulated = side_info.accel == Some(vmm::Accel::Emulated);
        let measure = || Ok(probe.bytes_per_s);
        let machine =
            machine::describe(&calibrations, gpu, &profile, &setup, is_emulated, measure)?;

        let work = &conditions.workload;
        let load = Load {
            vms: work.vms,
            depth: work.depth + work.tokens / 2,
        };
        let all = Forecast::new(&profile, &setup, &machine, load);
        let one = Forecast::new(&profile, &setup, &machine, Load { vms: 1, ..load });
        let batched = Batched::new(&profile, &setup.with_slots(1), &machine, load);
        let speed = |tok_s: f64| (work.clients == 1).then_some(tok_s);
        Ok(Self {
            total_tok_s: speed(all.total_tok_s),
            one_vm_tok_s: speed(one.total_tok_s),
            batched_tok_s: batched.and_then(|batched| speed(batched.total_tok_s)),
            kv_bytes: one.memory.kv_bytes,
            one_vm_bytes: one.memory.host_bytes,
            host_bytes: all.memory.host_bytes,
            further_gpu_bytes: (all.memory.gpu_bytes.zip(one.memory.gpu_bytes))
                .map(|(all, one)| all.saturating_sub(one) / u64::from(work.vms - 1)),
            calibrated_with: machine.calibrated_with,
        })
    }
}
