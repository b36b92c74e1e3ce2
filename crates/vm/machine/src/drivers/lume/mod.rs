//! llama-server in a macOS guest on Apple's paravirtual GPU, through Lume.
//!
//! A start clones an `image`, fills a `share`, and boots the clone as a `guest`. After a `login`
//! the server runs there, and a `relay` brings it to the VM's socket.

mod cli;
mod disks;
mod error;
mod guest;
mod image;
mod login;
pub mod metal;
mod relay;
mod share;

use files::Freed;
use plan::{Anatomy, Memory};

use super::{Accel, Driver, Launch, Started};
use crate::{Home, Settings, fit};
use cli::Cli;
pub(crate) use disks::Claim;
use disks::Disks;
pub use error::Error;
pub(crate) use guest::{Guest, copy_disk};
pub(crate) use image::Image;
use share::Share;

/// Apple's licence allows no more on one host, and its framework enforces that.
pub const MOST_GUESTS: usize = 2;

/// macOS does not boot on fewer.
const LEAST_CPUS: u16 = 2;

pub(crate) struct Lume;

impl Driver for Lume {
    fn check_host(&self, home: &Home, _: &Settings) -> Result<(), crate::Error> {
        Cli::find()?;
        Share::place(&home.dir)?;
        Ok(())
    }

    fn start(&self, launch: &Launch<'_>) -> Result<Started, crate::Error> {
        let Launch { home, vm, .. } = launch;
        let (unbound, disks) = (Cli::find()?, Disks::open(home)?);
        let lume = unbound.within(launch.group);
        if let Err(error) = disks.sweep(home, &lume) {
            vm.note(&format!("An unused disk stays: {error}"));
        }
        let disk = disks.admit(&lume)?;
        let held = launch.hold()?;
        let kept = vm.target.record.as_ref().and_then(|it| it.disk.clone());
        let source = match &kept {
            Some(name) if lume.has(name)? => name.clone(),
            Some(name) => return Err(Error::LostDisk(name.clone()).into()),
            None => Image::parse(launch.settings.image.as_deref())?.ensure(home, &lume)?,
        };
        let hardware = launch.hardware()?;
        launch.report(&hardware);
        let (name, mebibytes) = (disk.name.clone(), memory(launch).div_ceil(1 << 20));
        let guest = Guest {
            share: Share::fill(launch, hardware.gpu())?,
            has_vnc: !lume.can_disable_vnc()?,
            is_secured: kept.is_some(),
            relay: None,
            lume: unbound,
            disks,
            disk,
        };
        // Held to the end, so that whoever stops the VM waits until there is a disk to delete.
        let mut place = vm.mac();
        let guest = place.insert(guest);
        lume.call(&["clone", &source, &name])?;
        let cpus = launch.threads.max(LEAST_CPUS).to_string();
        lume.call(&[
            "set",
            &name,
            "--cpu",
            &cpus,
            "--memory",
            &format!("{mebibytes}MB"),
        ])?;

        let news = format!(
            "Booting the macOS guest {name}. It has a network, and can reach all that this host can"
        );
        vm.note(&news);
        tracing::info!("{news}");
        if guest.has_vnc {
            vm.warn("this Lume cannot turn VNC off, so the guest's screen may be open to the local network, behind a random password; upgrade to a release after 0.5.3");
        }
        let gpu = guest.boot(vm)?;
        vm.note(&format!("The guest's GPU: {gpu}"));
        if let Some(warning) = gpu.warning(hardware.gpu().is_some()) {
            vm.warn(warning);
        }
        Ok(Started {
            accel: Accel::Vz,
            guest_memory: Some(mebibytes << 20),
            _held: held,
            ..Started::default()
        })
    }
}

fn memory(launch: &Launch<'_>) -> u64 {
    launch.settings.guest_memory.unwrap_or_else(|| {
        let setup = fit::setup(launch.settings, Some(launch.header));
        Memory::new(&Anatomy::new(launch.model, launch.header), &setup, 1, None).guest_bytes
    })
}

/// The Lume on the `PATH`.
#[derive(Debug)]
pub struct Installed {
    pub version: String,
    pub can_disable_vnc: bool,
}

impl Installed {
    pub fn exists() -> bool {
        Cli::find().is_ok()
    }

    pub fn find() -> Result<Self, crate::Error> {
        let lume = Cli::find()?;
        Ok(Self {
            version: lume.version()?,
            can_disable_vnc: lume.can_disable_vnc()?,
        })
    }
}

/// How many more macOS guests may start now.
pub fn vacancies(home: &Home) -> Result<usize, crate::Error> {
    let lume = Cli::find()?;
    Ok(MOST_GUESTS.saturating_sub(Disks::open(home)?.guests(&lume)?.len()))
}

/// Deletes the home's disks that nothing needs. A home that has none needs no Lume.
pub(crate) fn sweep(home: &Home) -> Result<Vec<Freed>, crate::Error> {
    match Cli::find() {
        Ok(lume) if Disks::are_used(home) => Disks::open(home)?.sweep(home, &lume),
        _ => Ok(Vec::new()),
    }
}

fn secret() -> Result<String, crate::Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| std::io::Error::other(cause.to_string()))?;
    Ok(hex::encode(bytes))
}
