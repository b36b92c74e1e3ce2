//! The fleet's way to the host. Tests put a fake driver here.

use std::fmt::Debug;
use std::sync::Arc;

use home::{Home, Target};
use plan::HostMemory;
use vmm::gpu::Effort;
use vmm::{Footprints, Instance, Source};

pub trait Launcher: Debug + Send + Sync {
    /// A VM that has not been started.
    fn create(&self, home: &Home, target: &Target) -> Arc<dyn Instance>;

    /// The memory that such a VM needs, at each capacity that it could have. It blocks.
    fn footprints(
        &self,
        home: &Home,
        target: &Target,
        snapshots: &[Source],
        effort: Effort,
    ) -> Result<Footprints, vmm::Error>;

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

    fn footprints(
        &self,
        home: &Home,
        target: &Target,
        snapshots: &[Source],
        effort: Effort,
    ) -> Result<Footprints, vmm::Error> {
        Footprints::of(home, target, snapshots, effort)
    }

    fn host_memory(&self) -> Option<HostMemory> {
        HostMemory::here()
    }
}
