//! Calibrates the planner from a report, and describes this host to the planner.

use home::{Home, Settings};
use plan::{Calibration, Calibrations, HostMemory, Machine, Observation, Processor, Setup, Source};
use vmm::accel;
use vmm::gpu::{Effort, Hardware};

use crate::system::cpu_name;
use crate::{Error, Local, Report};

/// Stores a calibration for each local side, unless the run's workload or settings are not those that
/// plans assume.
pub fn store(report: &Report, sides: [Option<&Local>; 2]) -> Result<(), Error> {
    let work = &report.conditions.workload;
    let is_plain = work.clients == 1 && work.vms == 1 && !work.schema;
    let Some(decode) = report.speeds.decode.as_ref().filter(|_| is_plain) else {
        return Ok(());
    };
    let gpu = report.conditions.gpu.as_ref();
    let outside = report.breakdown.map_or(0.0, |step| step.outside_device_ms);
    let seen = [(decode.native_tok_s, 0.0), (Some(decode.vm_tok_s), outside)];
    for (local, (tok_s, fixed_ms)) in sides.into_iter().zip(seen) {
        let local = local.filter(|local| {
            local.settings.flags.is_empty() && local.settings.bandwidth_limit.is_none()
        });
        let Some((local, tok_s)) = local.zip(tok_s) else {
            continue;
        };
        let observation = Observation {
            hardware: gpu.map_or_else(cpu_name, |gpu| gpu.name.clone()),
            is_cpu: gpu.is_none(),
            model: local.model.name.clone(),
            bandwidth: report.bandwidth.probe.bytes_per_s,
            depth: work.depth + work.tokens / 2,
            tok_s,
            fixed_ms,
        };
        let (profile, setup) = local.plan_inputs()?;
        if let Some(calibration) = Calibration::new(&profile, &setup, observation) {
            Calibrations::add(&local.fleet.home().dir, calibration)?;
        }
    }
    Ok(())
}

/// This host as the planner takes it: calibrated by an earlier run, or else measured now.
pub fn this_machine(home: &Home, settings: &Settings, setup: &Setup) -> Result<Machine, Error> {
    let calibrations = Calibrations::load(&home.dir)?;
    let probe_gpu = |effort| {
        let hardware = Hardware::without_building(home, settings, effort);
        hardware.map(|hardware| hardware.gpu().map(|gpu| gpu.info.clone()))
    };
    let gpu = probe_gpu(Effort::Look)?.map(|gpu| (gpu.name, gpu.free_bytes));
    let is_emulated = accel::availability(settings.arch()).is_err();
    let measure = || match probe_gpu(Effort::Measure)?.and_then(|gpu| gpu.bytes_per_s) {
        Some(bytes_per_s) => Ok(bytes_per_s),
        None => Ok(bandwidth::measure()?.bytes_per_s),
    };
    let mut machine = machine(&calibrations, gpu, setup, is_emulated, measure)?;
    machine.memory = HostMemory::here();
    Ok(machine)
}

/// The calibrated machine, or else one with the bandwidth from `measure`. `gpu` is a name and a size.
pub fn machine(
    calibrations: &Calibrations,
    gpu: Option<(String, u64)>,
    setup: &Setup,
    is_emulated: bool,
    measure: impl FnOnce() -> Result<f64, Error>,
) -> Result<Machine, Error> {
    let (name, processor) = match gpu {
        Some((name, memory_bytes)) => (name, Processor::Card { memory_bytes }),
        None => (cpu_name(), Processor::Cpu),
    };
    let mut machine = match calibrations.machine(&name, processor, setup) {
        Some(calibrated) => calibrated,
        None => Machine::new(processor, Source::Measured.of(measure()?)),
    };
    if machine.fixed_ms.source == Source::Assumed {
        machine.fixed_ms = setup.driver.usual_fixed_ms(is_emulated);
    }
    machine.name = Some(name);
    Ok(machine)
}
