//! Whether the host has the memory for another VM.

use engine::Engine;
use models::gguf::Header;
use plan::units::show;
use plan::{Anatomy, Memory, Room, Runner, Setup};

use crate::gpu::{Effort, Hardware};
use crate::{DeviceKind, DriverKind, Error, Home, Kernels, Settings, Target};

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{name} needs {} of memory, and {} is in use; together they pass {}, which is 90% of {}. \
     Stop something else, lower --ctx or --parallel, choose a quantisation with `nearmetal plan`, \
     or start it anyway with --force",
    show(*needs), show(*used), show(*limit),
    if *is_cgroup { "this cgroup's limit" } else { "the host's" }
)]
pub struct Shortfall {
    pub name: String,
    pub needs: u64,
    /// With what has been promised.
    pub used: u64,
    pub limit: u64,
    pub is_cgroup: bool,
}

/// The settings as the planner takes them. Without a header they are those for any model.
pub fn setup(settings: &Settings, header: Option<&Header>) -> Setup {
    let runner = match settings.driver {
        DriverKind::Qemu => Runner::Qemu,
        DriverKind::Process => Runner::Process,
        DriverKind::Native => Runner::Native,
        DriverKind::Lume => Runner::Lume,
    };
    let ctx = settings.ctx(header.and_then(Header::context_length));
    let mut setup = Setup::new(runner, ctx);
    setup.parallel = settings.parallel();
    setup.threads = settings.threads();
    setup.batch = header.map_or(setup.batch, |header| header.batch(ctx));
    setup.repacks = settings.repacks();
    setup.has_own_kernels = settings.cpu_kernels() == Kernels::Auto;
    setup.card_quota = settings.device_memory;
    setup.with_flags(&settings.flags)
}

/// What would compute, as far as that can be told without building anything. A card whose back end
/// is built is asked with `effort`.
pub fn hardware(home: &Home, settings: &Settings, effort: Effort) -> Result<Hardware, Error> {
    let engine = match &settings.engine {
        Some(dir) => Some(Engine::prebuilt(dir)?),
        None => Engine::cached(&home.cache),
    };
    match (engine, settings.device) {
        (Some(engine), kind) => match Hardware::find(home, &engine, kind, Effort::Look)? {
            Hardware::Gpu(_) if effort != Effort::Look => {
                Hardware::find(home, &engine, kind, effort)
            }
            found => Ok(found),
        },
        (None, DeviceKind::Auto | DeviceKind::Cpu) => Ok(Hardware::Cpu(None)),
        (None, DeviceKind::Cuda) => Err(Error::GpuUnbuilt(engine::Api::Cuda)),
        (None, DeviceKind::Metal) => Err(Error::GpuUnbuilt(engine::Api::Metal)),
    }
}

/// The host memory that a VM takes once its contexts are full.
#[derive(Clone, Copy, Debug)]
pub struct Needs<'a> {
    target: &'a Target,
    pub(crate) footprint: Footprint,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    pub all: u64,
    /// Of that, the weights that another VM could map too.
    pub shared: u64,
}

impl<'a> Needs<'a> {
    pub fn of(home: &Home, target: &'a Target) -> Result<Self, Error> {
        let (model, settings) = (&target.model, &target.settings);
        let header = model.header()?;
        let (anatomy, setup) = (Anatomy::new(model, &header), setup(settings, Some(&header)));
        let mut memory = Memory::new(&anatomy, &setup, 1, None);
        // Asking a card takes a second or two. A small model is simply counted as if it had none.
        if Room::here().is_some_and(|room| memory.host_bytes > room.free() / 8) {
            let engine = home.engine(settings.engine.as_deref())?;
            let hardware = Hardware::find(home, &engine, settings.device, Effort::Prepare).ok();
            let gpu = hardware.as_ref().and_then(Hardware::gpu);
            memory = Memory::new(&anatomy, &setup, 1, gpu.map(|gpu| gpu.info.free_bytes));
        }
        let footprint = Footprint {
            all: memory.host_bytes,
            shared: memory.host_shared_bytes,
        };
        Ok(Self { target, footprint })
    }

    pub fn alone(self) -> u64 {
        self.footprint.all
    }

    /// Weights that one of `others` has mapped cost nothing more.
    pub fn beside<'b>(self, others: impl IntoIterator<Item = &'b Target>) -> u64 {
        if (others.into_iter()).any(|other| other.shares_weights(self.target)) {
            self.alone() - self.footprint.shared
        } else {
            self.alone()
        }
    }
}

/// Refuses a start that would take the host, or our cgroup, past 90% of its memory. `promised` is
/// what other VMs are yet to take.
pub fn check(target: &Target, needs: u64, promised: u64) -> Result<(), Shortfall> {
    Room::here().map_or(Ok(()), |room| within(room, target.name(), needs, promised))
}

fn within(room: Room, name: &str, needs: u64, promised: u64) -> Result<(), Shortfall> {
    if needs.saturating_add(promised) <= room.free() {
        return Ok(());
    }
    Err(Shortfall {
        name: name.into(),
        needs,
        used: room.used_bytes.saturating_add(promised),
        limit: room.limit(),
        is_cgroup: room.is_cgroup,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;

    #[test]
    fn a_start_past_nine_tenths_is_refused_with_the_figures() {
        let room = Room {
            used_bytes: 2 * GB,
            ..Room::empty(10 * GB)
        };
        assert!(within(room, "m", 6 * GB, GB).is_ok());
        let refusal = within(room, "m", 6 * GB + 1, GB).unwrap_err().to_string();
        let figures =
            "m needs 6.00 GB of memory, and 3.00 GB is in use; together they pass 9.00 GB";
        assert!(refusal.starts_with(figures), "{refusal}");
    }
}
