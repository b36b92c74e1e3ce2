//! `plan`.

mod args;
mod subject;
mod text;

use anyhow::Result;
use home::{Config, Home, Settings};
use models::Task;
use plan::{
    Alternative, Batched, Capacity, DriverKind, Forecast, HostMemory, Load, Machine, ModelProfile,
    Processor, Setup, Source, SpeedCheck,
};
use serde::Serialize;
use vmm::{Footprint, Footprints, ModelSize};

pub use args::Args;
use subject::{PullCost, Subject};

use crate::{output, usage_error};

/// The model size when none is named: a 7B model at Q4_K_M.
const USUAL_MODEL_BYTES: u64 = 4_200_000_000;

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    plan: Forecast,
    /// The speed once the context is full.
    full_context_tok_s: f64,
    /// One VM with a slot for each VM, or with `--parallel` for each. `None` for one VM without that flag.
    batched: Option<Batched>,
    /// The same model at other quantisations.
    quantizations: Vec<Alternative>,
    /// The check of `--measured-tok-s`.
    measured: Option<SpeedCheck>,
    model: Option<String>,
    quantization: Option<String>,
    /// The speeds and the recommended quantisation mean something only for `generation`.
    task: Task,
    /// What a pull would take. `None` unless the model has yet to be pulled.
    pull: Option<PullCost>,
    /// Whether the model's size is neither a file's nor given.
    is_size_assumed: bool,
    driver: DriverKind,
    ctx: u32,
    parallel: u16,
    /// Why the context and the slots are what they are.
    #[serde(skip)]
    footprint: Footprint,
    /// The most memory that cached prompts would take, besides `host_bytes`.
    prompt_cache_bytes: u64,
    #[serde(flatten)]
    load: Load,
    machine: Machine,
}

pub fn plan(home: &Home, args: Args) -> Result<()> {
    // For a named VM, the flags ask what a change would do.
    let named = args.model.as_ref().map(|name| home.named_vm(name));
    let (model, settings) = match named.transpose()?.flatten() {
        Some(vm) => (Some(Subject::of_target(&vm)?), vm.settings),
        None => (
            args.model
                .map(|name| Subject::find(home, &name))
                .transpose()?,
            Settings::default(),
        ),
    };
    let settings = args.settings.over(settings)?;
    let header = model.as_ref().map(|model| &model.header);
    let mut profile = match &model {
        Some(model) => model.profile.clone(),
        None => ModelProfile::of_size(args.model_size.unwrap_or(USUAL_MODEL_BYTES)),
    };
    let least = settings.setup(header, Capacity::LEAST);
    let machine = machine(home, &args.machine, &settings, &mut profile, &least)?;
    let task = model.as_ref().map_or(Task::Generation, |model| model.task);
    let size = ModelSize {
        profile: &profile,
        header,
        generates: task == Task::Generation,
    };
    // `memory_limit` is for this host, and not for one that the flags describe.
    let limit = args
        .machine
        .is_this_host()
        .then(|| Config::load(home))
        .transpose()?;
    let free = machine.memory.map(HostMemory::free).into_iter();
    let free = free
        .chain(limit.and_then(|config| config.memory_limit))
        .min();
    let total = machine.memory.map_or(u64::MAX, |it| it.total_bytes);
    let footprints = |gpu| Footprints::new(size, &settings, gpu, total);
    let shared = footprints(machine.gpu()).least().gpu_shared_bytes;
    let gpu = machine.gpu().map(|it| it.for_each(shared, args.vms.into()));
    let footprint = footprints(gpu).share(free.unwrap_or(u64::MAX), args.vms.into());
    let setup = settings.setup(header, footprint.capacity);
    let (vms, depth, ctx) = (args.vms, args.depth, setup.ctx);
    if depth > ctx {
        let cause = format!("--depth {depth} is past the context of {ctx} tokens; raise --ctx");
        return Err(usage_error(cause).into());
    }

    let load = Load { vms, depth };
    let plan = Forecast::new(&profile, &setup, &machine, load);
    let full = Forecast::new(&profile, &setup, &machine, Load { vms, depth: ctx });
    // Cached prompts give way to VMs, and have half of what those leave.
    let left = free.map_or(u64::MAX, |free| {
        free.saturating_sub(plan.memory.host_bytes) / 2
    });
    let report = Report {
        prompt_cache_bytes: settings.prompt_cache().saturating_mul(vms.into()).min(left),
        footprint,
        full_context_tok_s: full.decode_tok_s,
        batched: Batched::new(
            &profile,
            &setup.with_slots(settings.parallel.unwrap_or(1)),
            &machine,
            load,
        ),
        quantizations: match model {
            Some(_) => Alternative::all(&profile, &setup, &machine, load),
            None => Vec::new(),
        },
        measured: (args.measured_tok_s).map(|tok_s| SpeedCheck::new(tok_s, &plan, &machine)),
        is_size_assumed: model.is_none() && args.model_size.is_none(),
        quantization: model.as_ref().map(|model| model.quantization.clone()),
        task,
        pull: model.as_ref().and_then(|model| model.pull),
        model: model.map(|model| model.name),
        driver: setup.driver,
        parallel: setup.parallel,
        plan,
        ctx,
        load,
        machine,
    };
    if let Some(measured) = report
        .measured
        .as_ref()
        .filter(|measured| !measured.possible)
    {
        tracing::warn!(
            "{} tok/s is above the physical limit of {:.1}; the figure is for a prompt, a batch or a smaller model, or tokens were drafted",
            measured.tok_s,
            measured.limit_tok_s
        );
    }
    if args.format.json {
        return output::json(&report);
    }
    text::write(&report)
}

/// The machine that the flags name, or else this one, with each figure that they give.
fn machine(
    home: &Home,
    args: &args::MachineArgs,
    settings: &Settings,
    profile: &mut ModelProfile,
    setup: &Setup,
) -> Result<Machine> {
    let given = |value| Source::Given.of(value);
    let mut machine = match (args.hardware, args.bandwidth) {
        (Some(hardware), _) => {
            let mut machine = hardware.machine();
            machine.fixed_ms = setup.driver.usual_fixed_ms(false);
            if machine.has_card() && setup.runs_own_kernels(profile, true) {
                machine.assume_own_gpu_kernels();
            }
            machine
        }
        (None, Some(rate)) => Machine::new(Processor::Unified, given(rate as f64)),
        (None, None) => ::bench::this_machine(home, settings, profile, setup)?,
    };
    let bandwidth = args.bandwidth.map(|rate| rate as f64);
    for (figure, value) in [
        (&mut machine.bandwidth, bandwidth),
        (&mut machine.efficiency, args.efficiency),
        (&mut machine.tax, args.tax),
        (&mut machine.fixed_ms, args.fixed_cost),
    ] {
        *figure = value.map_or(*figure, given);
    }
    machine.memory = args.memory.map(HostMemory::empty).or(machine.memory);
    Ok(machine)
}
