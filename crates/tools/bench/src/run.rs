//! A whole run: notes the conditions, starts the sides, and has them sampled.

use bandwidth::Probe;
use control::GpuInfo;
use home::{DriverKind, RunDir};
use plan::{HostMemory, Memory};
use synthetic::ModelShape;
use vmm::blocking;
use vmm::gpu::{Effort, Hardware};

use crate::completion::quote;
use crate::report::{Conditions, GpuSummary, Report};
use crate::rounds::Participants;
use crate::samples::{SideInfo, Sides};
use crate::side::{Request, Server, Servers};
use crate::{Error, Local, Remote, Workload, agents, calibrate, several, side, system};

/// The server that is compared with native.
#[derive(Debug)]
pub enum Subject {
    Local(Local),
    Remote {
        remote: Remote,
        native: Option<Local>,
    },
}

/// Runs the benchmark. The gateway serves on the caller's runtime, which must have one thread and nothing else to do.
/// Dropping the future stops its VMs.
pub async fn run(subject: Subject, workload: Workload) -> Result<Report, Error> {
    let (mut native, mut vm, remote) = match subject {
        Subject::Local(vm) => (Some(vm.to_native()), Some(vm), None),
        Subject::Remote { remote, native } => (native, None, Some(remote)),
    };
    let servers = workload.vms * (u16::from(native.is_some()) + u16::from(vm.is_some()));
    let (conditions, remote, probe, locals) = blocking(move || {
        let mut conditions = Conditions::of_host(workload);
        // Beside several VMs there is one alone, and on each side one with the slots of all.
        let up_at_once = if workload.vms > 1 {
            servers + 2 * workload.vms + 1
        } else {
            servers
        };
        for local in [&mut native, &mut vm].into_iter().flatten() {
            local.size(workload, up_at_once)?;
        }
        let mut gpu_info = None;
        if let Some(local) = vm.as_ref().or(native.as_ref()) {
            local.describe(&mut conditions)?;
            gpu_info = local.gpu_info()?;
        }
        if let Some(gpu) = &gpu_info {
            let mut up = Vec::new();
            for side in [&mut native, &mut vm].into_iter().flatten() {
                side.lacks_gpu_kernels = gpu.instructions.is_none();
                side.has_unified_memory = gpu.is_unified;
                up.push((side.clone(), workload.vms));
                up.extend((workload.vms > 1).then(|| (side.batched(workload), 1)));
            }
            up.extend(
                vm.clone()
                    .filter(|_| workload.vms > 1)
                    .map(|alone| (alone, 1)),
            );
            check_gpu_holds(gpu, &up)?;
        }
        let remote = remote
            .map(|remote| check_endpoint(remote, &mut conditions))
            .transpose()?;
        let probe = match gpu_info.as_ref().and_then(|gpu| gpu.bytes_per_s) {
            Some(bytes_per_s) => Probe {
                bytes_per_s,
                ..Probe::default()
            },
            None => bandwidth::measure(HostMemory::available())?,
        };
        conditions.gpu = gpu_info.map(|gpu| GpuSummary {
            name: gpu.name,
            memory_bytes: gpu.total_bytes,
        });
        Ok::<_, Error>((conditions, remote, probe, [native, vm]))
    })
    .await?;
    match locals {
        [Some(native), Some(vm)] if workload.vms > 1 => {
            several::bench(native, vm, probe, conditions).await
        }
        locals => one_each(locals, remote, probe, conditions).await,
    }
}

/// One server on each side. `remote` takes the place of the second of `locals`.
async fn one_each(
    mut locals: [Option<Local>; 2],
    remote: Option<Server>,
    probe: Probe,
    conditions: Conditions,
) -> Result<Report, Error> {
    let mut side_infos = [SideInfo::default(), SideInfo::default()];
    for (local, side_info) in locals.iter().zip(&mut side_infos) {
        if let Some(local) = local {
            *side_info = local.warm_up(1).await?;
        }
    }
    let mut up = Vec::new();
    let mut scratch = None;
    if let Some(vm) = locals[1]
        .as_mut()
        .filter(|_| conditions.workload.agents > 0)
    {
        let folder = scratch.insert(RunDir::new(&vm.fleet.home().dir)?);
        vm.prompts_folder = Some(folder.path().join("prompts"));
    }
    let mut sides = [Servers::default(), Servers::from_iter(remote)];
    for (index, local) in locals.iter().enumerate() {
        let Some(local) = local else { continue };
        let running = local.start_cold(&mut side_infos[index]).await?;
        sides[index] = running.servers.clone();
        up.push(running);
    }
    let [native, vm] = sides;
    let participants = Participants {
        native,
        vm,
        ..Participants::default()
    };
    let samples = participants.sample(conditions.workload).await?;
    let mut report = Report::new(samples, &Sides::from(side_infos), probe, conditions);
    if let [Some(native), Some(vm)] = &locals
        && report.conditions.workload.agents > 0
    {
        report.agents = Some(agents::bench([native, vm], up, report.conditions.workload).await?);
    }
    if let Err(cause) = calibrate::store(&report, locals.each_ref().map(Option::as_ref)) {
        let warning = format!("`plan` will not learn from this run: {cause}");
        report.speeds.warnings.push(warning);
    }
    Ok(report)
}

/// Fails before anything slow is done if the endpoint will not answer.
fn check_endpoint(mut remote: Remote, conditions: &mut Conditions) -> Result<Server, Error> {
    side::block_on(async {
        remote.find_model().await;
        Ok(())
    })?;
    conditions.url = Some(remote.url.clone());
    conditions.url_model = remote.model.as_deref().map(quote);
    conditions.driver = None;
    let side = Server::Remote(remote);
    side.complete(Request::one_token("Hello"))?;
    Ok(side)
}

/// Fails unless the GPU holds all servers. The last server would otherwise get part of the GPU, and the
/// sides would not be alike. `up` has each kind of server, with its count.
fn check_gpu_holds(gpu: &GpuInfo, up: &[(Local, u16)]) -> Result<(), Error> {
    let (mut servers, mut needed) = (0, 0_u64);
    let boundless = vmm::gpu::free_memory(gpu).with_bytes(u64::MAX);
    for (local, count) in up {
        let (profile, setup) = local.plan_inputs()?;
        let memory = Memory::new(&profile, &setup, *count, Some(boundless));
        // With unified memory, all of them map the same weights.
        let counted = if gpu.is_unified && servers > 0 {
            memory.host_shared_bytes
        } else {
            0
        };
        servers += *count;
        needed = needed.saturating_add(memory.gpu_bytes.unwrap_or(0).saturating_sub(counted));
    }
    if needed > gpu.total_bytes {
        return Err(Error::GpuTooSmall {
            servers,
            needed,
            total: gpu.total_bytes,
        });
    }
    Ok(())
}

impl Local {
    /// Chooses the capacity for so many `servers`, and fails if the workload does not fit in that.
    fn size(&mut self, workload: Workload, servers: u16) -> Result<(), Error> {
        let capacity = *self.capacity.insert(self.capacity(servers)?);
        // Unless it is given a number of slots, plain llama-server has one context for them all.
        let is_shared = self.settings.is_plain && self.settings.parallel.is_none();
        workload.check_fits(
            capacity.ctx,
            if is_shared {
                workload.clients.min(capacity.parallel)
            } else {
                1
            },
        )
    }

    pub(crate) fn describe(&self, conditions: &mut Conditions) -> Result<(), Error> {
        let (model, settings) = (&self.model, &self.settings);
        conditions.model = Some(model.name.clone());
        conditions.synthetic = self.synthetic.as_ref().map(ModelShape::identity);
        if self.synthetic.is_none() {
            conditions.model_sha256 = Some(files::sha256(&model.path)?);
        }
        conditions.model_bytes = Some(model.bytes);
        conditions.quantization = Some(model.quantization.clone());
        conditions.driver = Some(settings.driver);
        if settings.driver == DriverKind::Qemu {
            conditions.qemu = system::qemu(settings);
        }
        conditions.threads = Some(settings.threads());
        conditions.ctx = self.capacity.map(|it| it.ctx);
        conditions.parallel = self.capacity.map(|it| it.parallel);
        conditions.prompt_cache =
            Some(settings.prompt_cache()).filter(|_| settings.driver.has_device());
        conditions.bandwidth_limit = settings.bandwidth_limit;
        conditions.flags.clone_from(&settings.flags);
        Ok(())
    }

    /// The GPU that both sides will compute on, if any, with its bandwidth.
    fn gpu_info(&self) -> Result<Option<GpuInfo>, Error> {
        let (home, settings) = (self.fleet.home(), &self.settings);
        let engine = vmm::engine(home, settings.engine.as_deref())?;
        let hardware = Hardware::find(home, &engine, settings.device, Effort::Measure)?;
        Ok(hardware.gpu().map(|gpu| gpu.info.clone()))
    }
}
