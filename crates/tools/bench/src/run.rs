//! A whole run: notes the conditions, starts the sides, and has them sampled.

use bandwidth::Probe;
use control::GpuInfo;
use home::DriverKind;
use plan::Memory;
use synthetic::ModelShape;
use vmm::blocking;
use vmm::gpu::{Effort, Hardware};

use crate::completion::quote;
use crate::report::{Conditions, GpuSummary, Report};
use crate::rounds::Participants;
use crate::samples::{SideInfo, Sides};
use crate::side::{Request, Server, Servers};
use crate::{Error, Local, Remote, Workload, calibrate, several, side, system};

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
    let (native, vm, remote) = match subject {
        Subject::Local(vm) => (Some(vm.to_native()), Some(vm), None),
        Subject::Remote { remote, native } => (native, None, Some(remote)),
    };
    let local = vm.clone().or_else(|| native.clone());
    let servers = workload.vms * (u16::from(native.is_some()) + u16::from(vm.is_some()));
    let (conditions, remote, probe) = blocking(move || {
        let mut conditions = Conditions::of_host(workload);
        let mut gpu_info = None;
        if let Some(local) = local {
            local.describe(&mut conditions)?;
            gpu_info = local.gpu_info()?;
            if let Some(gpu) = &gpu_info {
                let mut up = vec![(local.clone(), servers)];
                if workload.vms > 1 {
                    up.extend([(local.batched(workload.vms), 1), (local, 1)]);
                }
                check_gpu_holds(gpu, &up)?;
            }
        }
        let remote = remote
            .map(|remote| check_endpoint(remote, &mut conditions))
            .transpose()?;
        let probe = match gpu_info.as_ref().and_then(|gpu| gpu.bytes_per_s) {
            Some(bytes_per_s) => Probe {
                bytes_per_s,
                ..Probe::default()
            },
            None => bandwidth::measure()?,
        };
        conditions.gpu = gpu_info.map(|gpu| GpuSummary {
            name: gpu.name,
            memory_bytes: gpu.total_bytes,
        });
        Ok::<_, Error>((conditions, remote, probe))
    })
    .await?;
    match [native, vm] {
        [Some(native), Some(vm)] if workload.vms > 1 => {
            several::bench(native, vm, probe, conditions).await
        }
        locals => one_each(locals, remote, probe, conditions).await,
    }
}

/// One server on each side. `remote` takes the place of the second of `locals`.
async fn one_each(
    locals: [Option<Local>; 2],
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
    for (local, count) in up {
        let (profile, setup) = local.to_native().plan_inputs()?;
        let memory = Memory::new(&profile, &setup, *count, Some(u64::MAX));
        servers += *count;
        needed = needed.saturating_add(memory.gpu_bytes.unwrap_or(0));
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
    fn describe(&self, conditions: &mut Conditions) -> Result<(), Error> {
        let (model, settings) = (&self.model, &self.settings);
        let ctx = settings.ctx(model.header()?.context_length());
        conditions.workload.check_fits(ctx)?;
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
        conditions.ctx = Some(ctx);
        conditions.parallel = Some(settings.parallel());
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
