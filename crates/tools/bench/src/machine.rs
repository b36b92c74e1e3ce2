//! Describes this host to the planner.

use home::{Home, Settings};
use plan::{
    Calibrations, DriverKind, GpuMemory, HostMemory, Machine, ModelProfile, Processor, Setup,
    Source, WorkingSet,
};
use vmm::accel;
use vmm::gpu::{Effort, Hardware, free_memory};

use crate::Error;
use crate::system::cpu_name;

/// This host as the planner takes it: calibrated by an earlier run, or else measured now. `profile`
/// learns if the GPU lacks our kernels.
pub fn this_machine(
    home: &Home,
    settings: &Settings,
    profile: &mut ModelProfile,
    setup: &Setup,
) -> Result<Machine, Error> {
    let calibrations = Calibrations::load(&home.dir)?;
    let probe_gpu = |effort| {
        let hardware = Hardware::without_building(home, settings, effort);
        hardware.map(|hardware| hardware.gpu().map(|gpu| gpu.info.clone()))
    };
    let gpu = probe_gpu(Effort::Look)?;
    if gpu.as_ref().is_some_and(|it| it.instructions.is_none()) {
        profile.lack_gpu_kernels();
    }
    let gpu = gpu.map(|gpu| (gpu.name.clone(), free_memory(&gpu)));
    let is_emulated = accel::availability(&home.cache, settings.arch()).is_err();
    let measure = || match probe_gpu(Effort::Measure)?.and_then(|gpu| gpu.bytes_per_s) {
        Some(bytes_per_s) => Ok(bytes_per_s),
        None => Ok(bandwidth::measure(HostMemory::available())?.bytes_per_s),
    };
    let mut machine = describe(&calibrations, gpu, profile, setup, is_emulated, measure)?;
    machine.memory = HostMemory::here();
    Ok(machine)
}

/// The calibrated machine, or else one with the bandwidth from `measure`. `gpu` is a name and a size.
pub fn describe(
    calibrations: &Calibrations,
    gpu: Option<(String, GpuMemory)>,
    profile: &ModelProfile,
    setup: &Setup,
    is_emulated: bool,
    measure: impl FnOnce() -> Result<f64, Error>,
) -> Result<Machine, Error> {
    let unified = gpu.as_ref().map(|it| it.1).filter(|it| it.is_unified);
    let (name, processor) = match gpu {
        Some((name, _)) if unified.is_some() => (name, Processor::Unified),
        Some((name, memory)) => (
            name,
            Processor::Gpu {
                memory_bytes: memory.bytes,
            },
        ),
        None => (cpu_name(), Processor::Cpu),
    };
    let mut machine = match calibrations.machine(&name, processor, profile, setup) {
        Some(calibrated) => calibrated,
        None => Machine::new(processor, Source::Measured.of(measure()?)),
    };
    if machine.fixed_ms.source == Source::Assumed {
        machine.fixed_ms = setup.driver.usual_fixed_ms(is_emulated);
    }
    machine.emulates_guest = is_emulated && setup.driver == DriverKind::Qemu;
    machine.working_set = unified.map(|it| WorkingSet::Reported(it.bytes));
    let is_ours = machine.has_card() && setup.runs_own_kernels(profile, true);
    if is_ours && machine.calibrated_with.is_none() {
        machine.assume_own_gpu_kernels();
    }
    machine.name = Some(name);
    Ok(machine)
}
