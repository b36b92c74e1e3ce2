//! The fleet's way to the host. Tests put a fake driver here.

use std::fmt::Debug;
use std::sync::Arc;

use home::{Home, Target};
use plan::HostMemory;
use vmm::{Footprint, Instance};

pub trait Launcher: Debug + Send + Sync {
    /// A VM that has not been started.
    fn create(&self, home: &Home, target: &Target) -> Arc<dyn Instance>;

    /// The memory that such a VM needs. It blocks.
    fn footprint(&self, home: &Home, target: &Target) -> Result<Footprint, vmm::Error>;

    /// The host's memory, if the host tells.
    fn host_memory(&self) -> Option<HostMemory>;
}

/// Runs real VMs on this host.
#[derive(Debug)]
pub struct HostLauncher;

impl Launcher for HostLauncher {
    fn create(&self, home: &Home, target: &Target) -> Arc<dyn Instance> {
        vmm::create(home, target)
    }

    fn footprint(&self, home: &Home, target: &Target) -> Result<Footprint, vmm::Error> {
        Footprint::of(home, target)
    }

    fn host_memory(&self) -> Option<HostMemory> {
        HostMemory::here()
    }
}
