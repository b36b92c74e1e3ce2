//! The host memory that a VM takes once its contexts are full.

use home::{Home, Target};
use plan::{HostMemory, Memory, ModelProfile};

use crate::gpu::{Effort, Hardware};
use crate::{Error, engine};

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub bytes: u64,
    /// The part of `bytes` that is weights which another VM could map too.
    pub shared_bytes: u64,
}

impl Footprint {
    pub fn of(home: &Home, target: &Target) -> Result<Self, Error> {
        let (model, settings) = (&target.model, &target.settings);
        let header = model.header()?;
        let profile = ModelProfile::new(model, &header);
        let setup = settings.setup(Some(&header));
        let mut memory = Memory::new(&profile, &setup, 1, None);
        // Asking a GPU takes a second or two. A small model is simply counted as if there were none.
        if HostMemory::here().is_some_and(|host| memory.host_bytes > host.free() / 8) {
            let engine = engine(home, settings.engine.as_deref())?;
            let hardware = Hardware::find(home, &engine, settings.device, Effort::Prepare).ok();
            let gpu = hardware.as_ref().and_then(Hardware::gpu);
            memory = Memory::new(&profile, &setup, 1, gpu.map(|gpu| gpu.info.free_bytes));
        }
        Ok(Self {
            bytes: memory.host_bytes,
            shared_bytes: memory.host_shared_bytes,
        })
    }
}
