//! A whole run: notes the conditions, starts the sides, and has them sampled.

use machine::gpu::{Effort, GpuInfo, Hardware};
use machine::{DriverKind, fit};
use plan::{Anatomy, Memory};
use serde::Serialize;

use crate::completion::quote;
use crate::probe::Probe;
use crate::report::{Card, Conditions, Footprint, Report, Sides};
use crate::rounds::Lineup;
use crate::side::{Request, Servers, Side};
use crate::threads::blocking;
use crate::{Error, Local, Remote, Shape, calibrate, probe, several, system};

/// More than the shortest prompt takes.
const LEAST_DEPTH: u32 = 16;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Workload {
    pub rounds: u32,
    /// Decoded by each client in each round.
    pub tokens: u32,
    /// 0 skips that part.
    pub prompt_tokens: u32,
    /// Tokens in the context before decoding.
    pub depth: u32,
    /// On each server.
    pub clients: u16,
    /// Servers on each side, all working at once.
    pub vms: u16,
    pub schema: bool,
    pub temperature: f64,
}

/// What takes the VM's side.
#[derive(Debug)]
pub enum Subject {
    Local(Local),
    Remote {
        remote: Remote,
        native: Option<Local>,
    },
}

/// The gateways serve on the caller's runtime, which must have one thread and nothing else to do.
/// Dropping the future stops their VMs.
pub async fn bench(subject: Subject, workload: Workload) -> Result<Report, Error> {
    let (native, vm, remote) = match subject {
        Subject::Local(vm) => (Some(vm.to_native()), Some(vm), None),
        Subject::Remote { remote, native } => (native, None, Some(remote)),
    };
    let local = vm.clone().or_else(|| native.clone());
    let servers = workload.vms * (u16::from(native.is_some()) + u16::from(vm.is_some()));
    let (conditions, remote, probe) = blocking(move || {
        let mut conditions = Conditions::of_host(workload);
        let mut survey = None;
        if let Some(local) = local {
            local.describe(&mut conditions)?;
            survey = local.survey_card()?;
            if let Some(card) = &survey {
                let mut up = vec![(local.clone(), servers)];
                if workload.vms > 1 {
                    up.extend([(local.batched(workload.vms), 1), (local, 1)]);
                }
                check_card_holds(card, &up)?;
            }
        }
        let remote = remote
            .map(|remote| reach(remote, &mut conditions))
            .transpose()?;
        let probe = match survey.as_ref().and_then(|card| card.bytes_per_s) {
            Some(bytes_per_s) => Probe {
                bytes_per_s,
                ..Probe::default()
            },
            None => probe::measure()?,
        };
        conditions.card = survey.map(|card| Card {
            name: card.name,
            memory_bytes: card.total_bytes,
        });
        Ok((conditions, remote, probe))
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
    remote: Option<Side>,
    probe: Probe,
    conditions: Conditions,
) -> Result<Report, Error> {
    let mut footprints = [Footprint::default(), Footprint::default()];
    for (local, footprint) in locals.iter().zip(&mut footprints) {
        if let Some(local) = local {
            *footprint = local.rehearse(1).await?;
        }
    }
    let mut up = Vec::new();
    let mut sides = [Servers::default(), Servers::from_iter(remote)];
    for (index, local) in locals.iter().enumerate() {
        let Some(local) = local else { continue };
        let running = local.start_cold(&mut footprints[index]).await?;
        sides[index] = running.servers();
        up.push(running);
    }
    let [native, vm] = sides;
    let lineup = Lineup {
        native,
        vm,
        ..Lineup::default()
    };
    let samples = lineup.sample(conditions.workload).await?;
    let mut report = Report::new(samples, &Sides::from(footprints), probe, conditions);
    if let Err(cause) = calibrate::store(&report, locals.each_ref().map(Option::as_ref)) {
        let warning = format!("`plan` will not learn from this run: {cause}");
        report.speeds.warnings.push(warning);
    }
    Ok(report)
}

/// Fails before anything slow is done if the endpoint will not answer.
fn reach(mut remote: Remote, conditions: &mut Conditions) -> Result<Side, Error> {
    remote.find_model();
    conditions.url = Some(remote.url.clone());
    conditions.url_model = remote.model.as_deref().map(quote);
    conditions.driver = None;
    let side = Side::Remote(remote);
    side.complete(Request::one_token("Hello"))?;
    Ok(side)
}

/// The last to start would otherwise get part of the card, and the sides would not be alike. `up`
/// has each kind of server, and how many of it.
fn check_card_holds(card: &GpuInfo, up: &[(Local, u16)]) -> Result<(), Error> {
    let (mut servers, mut needed) = (0, 0_u64);
    for (local, count) in up {
        let header = local.model.header()?;
        let anatomy = Anatomy::new(&local.model, &header);
        let setup = fit::setup(&local.to_native().settings, Some(&header));
        let memory = Memory::new(&anatomy, &setup, *count, Some(u64::MAX));
        servers += *count;
        needed = needed.saturating_add(memory.card_bytes.unwrap_or(0));
    }
    if needed > card.total_bytes {
        return Err(Error::CardTooSmall {
            servers,
            needed,
            total: card.total_bytes,
        });
    }
    Ok(())
}

impl Local {
    fn describe(&self, conditions: &mut Conditions) -> Result<(), Error> {
        let Self {
            model, settings, ..
        } = self;
        let ctx = settings.ctx(model.header()?.context_length());
        conditions.workload.check_fits(ctx)?;
        conditions.model = Some(model.name.clone());
        conditions.synthetic = self.synthetic.as_ref().map(Shape::identity);
        if self.synthetic.is_none() {
            conditions.model_sha256 = Some(files::sha256(&model.path)?);
        }
        conditions.model_bytes = Some(model.bytes);
        conditions.quantization = Some(model.quantization.clone());
        conditions.driver = Some(settings.driver);
        conditions.qemu = (settings.driver == DriverKind::Qemu)
            .then(|| system::qemu(settings))
            .flatten();
        conditions.threads = Some(settings.threads());
        conditions.ctx = Some(ctx);
        conditions.parallel = Some(settings.parallel());
        conditions.bandwidth_limit = settings.bandwidth_limit;
        conditions.flags.clone_from(&settings.flags);
        Ok(())
    }

    /// The card that both sides will compute on, if any, with its bandwidth.
    fn survey_card(&self) -> Result<Option<GpuInfo>, Error> {
        let engine = self.home.engine(self.settings.engine.as_deref())?;
        let hardware = Hardware::find(&self.home, &engine, self.settings.device, Effort::Measure)?;
        Ok(hardware.gpu().map(|card| card.info.clone()))
    }
}

impl Workload {
    fn check_fits(&self, ctx: u32) -> Result<(), Error> {
        let decode = u64::from(self.depth.max(LEAST_DEPTH)) + u64::from(self.tokens);
        let needed = decode.max(self.prompt_tokens.into()) + 1;
        if needed > u64::from(ctx) {
            return Err(Error::Context { needed, ctx });
        }
        Ok(())
    }
}
