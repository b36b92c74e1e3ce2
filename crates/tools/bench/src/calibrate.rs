//! What a report teaches the planner, and what the planner then knows of this host.

use home::{Home, Settings};
use plan::{
    Calibration, Calibrations, HostMemory, Machine, ModelProfile, Observation, Processor, Setup,
    Source,
};
use vmm::accel;
use vmm::gpu::{Effort, Hardware};

use crate::system::cpu_name;
use crate::{Error, Local, Report};

/// Stores what each local side showed, unless its run was of a kind that plans do not start from.
pub fn store(report: &Report, sides: [Option<&Local>; 2]) -> Result<(), Error> {
    let work = &report.conditions.workload;
    let is_plain = work.clients == 1 && work.vms == 1 && !work.schema;
    let Some(decode) = report.speeds.decode.as_ref().filter(|_| is_plain) else {
        return Ok(());
    };
    let card = report.conditions.card.as_ref();
    let outside = report.breakdown.map_or(0.0, |step| step.outside_device_ms);
    let seen = [(decode.native_tok_s, 0.0), (Some(decode.vm_tok_s), outside)];
    for (local, (tok_s, fixed_ms)) in sides.into_iter().zip(seen) {
        let local = local.filter(|local| {
            local.settings.flags.is_empty() && local.settings.bandwidth_limit.is_none()
        });
        let Some((local, tok_s)) = local.zip(tok_s) else {
            continue;
        };
        let header = local.model.header()?;
        let observation = Observation {
            hardware: card.map_or_else(cpu_name, |card| card.name.clone()),
            is_cpu: card.is_none(),
            model: local.model.name.clone(),
            bandwidth: report.bandwidth.probe.bytes_per_s,
            depth: work.depth + work.tokens / 2,
            tok_s,
            fixed_ms,
        };
        let profile = ModelProfile::new(&local.model, &header);
        let setup = local.settings.setup(Some(&header));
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
    let (name, processor) = match probe_gpu(Effort::Look)? {
        Some(gpu) => (
            gpu.name,
            Processor::Card {
                memory_bytes: gpu.free_bytes,
            },
        ),
        None => (cpu_name(), Processor::Cpu),
    };
    let mut machine = match calibrations.machine(&name, processor, setup) {
        Some(calibrated) => calibrated,
        None => {
            let of_gpu = probe_gpu(Effort::Measure)?.and_then(|gpu| gpu.bytes_per_s);
            let bandwidth =
                of_gpu.map_or_else(|| bandwidth::measure().map(|probe| probe.bytes_per_s), Ok)?;
            Machine::new(processor, Source::Measured.of(bandwidth))
        }
    };
    if machine.fixed_ms.source == Source::Assumed {
        machine.fixed_ms = setup
            .driver
            .usual_fixed_ms(accel::availability(settings.arch()).is_err());
    }
    Ok(Machine {
        name: Some(name),
        memory: HostMemory::here(),
        ..machine
    })
}
