//! What `plan --vms N` says of the run. It has learnt nothing from the run itself.

use plan::{Batched, Calibrations, Forecast, Load, Machine, ModelProfile, Processor, Source};
use serde::Serialize;

use crate::report::Conditions;
use crate::samples::SideInfo;
use crate::{Error, Local, system};
use bandwidth::Probe;

/// The speeds are `None` unless each VM has one slot and one client, which is what plans are for.
#[derive(Debug, Serialize)]
pub struct Planned {
    pub total_tok_s: Option<f64>,
    pub one_vm_tok_s: Option<f64>,
    pub batched_tok_s: Option<f64>,
    /// Of one VM.
    pub kv_bytes: u64,
    /// The host memory of one VM and of all, once their contexts are full.
    pub one_vm_bytes: u64,
    pub host_bytes: u64,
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
        let header = vm.model.header()?;
        let profile = ModelProfile::new(&vm.model, &header);
        let setup = vm.settings.setup(Some(&header));
        let (name, processor) = match &conditions.card {
            Some(card) => {
                let memory_bytes = card.memory_bytes;
                (card.name.clone(), Processor::Card { memory_bytes })
            }
            None => (system::cpu_name(), Processor::Cpu),
        };
        // One that cannot be read is as good as none, and `calibrated_with` shows that.
        let calibrations = Calibrations::load(&vm.fleet.home().dir).unwrap_or_default();
        let mut machine = calibrations
            .machine(&name, processor, &setup)
            .unwrap_or_else(|| Machine::new(processor, Source::Measured.of(probe.bytes_per_s)));
        if machine.fixed_ms.source == Source::Assumed {
            let is_emulated = side_info.accel == Some(vmm::Accel::Emulated);
            machine.fixed_ms = setup.driver.usual_fixed_ms(is_emulated);
        }

        let work = &conditions.workload;
        let load = Load {
            vms: work.vms,
            depth: work.depth + work.tokens / 2,
        };
        let all = Forecast::new(&profile, &setup, &machine, load);
        let one = Forecast::new(&profile, &setup, &machine, Load { vms: 1, ..load });
        let batched = Batched::new(&profile, &setup, &machine, load);
        let speed = |tok_s: f64| (work.clients == 1 && setup.parallel == 1).then_some(tok_s);
        Ok(Self {
            total_tok_s: speed(all.total_tok_s),
            one_vm_tok_s: speed(one.total_tok_s),
            batched_tok_s: batched.and_then(|batched| speed(batched.total_tok_s)),
            kv_bytes: one.memory.kv_bytes,
            one_vm_bytes: one.memory.host_bytes,
            host_bytes: all.memory.host_bytes,
            calibrated_with: machine.calibrated_with,
        })
    }
}
