//! The ways to run llama-server.

mod device;
pub mod lume;
mod native;
pub mod process;
pub mod qemu;

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use engine::Engine;
use files::{At, Lock};
use models::Model;
use models::gguf::Header;
use serde::{Deserialize, Serialize};

use crate::gpu::{Effort, Hardware};
use crate::group::ProcessGroup;
use crate::roster::Roster;
use crate::{DeviceKind, DriverKind, Error, Home, Kernels, Settings, Vm, server};

pub(crate) trait Driver {
    /// Fails, before anything slow is done, if this host cannot run it.
    fn check_host(&self, _: &Home, _: &Settings) -> Result<(), Error> {
        Ok(())
    }

    /// Starts the processes in the launch's group. The server then comes up on
    /// [`wire::boot::SERVER_SOCKET`] in the launch's folder.
    fn start(&self, launch: &Launch<'_>) -> Result<Started, Error>;
}

impl DriverKind {
    pub(crate) fn driver(self) -> &'static dyn Driver {
        match self {
            Self::Qemu => &qemu::Qemu,
            Self::Process => &process::Process,
            Self::Native => &native::Native,
            Self::Lume => &lume::Lume,
        }
    }
}

/// All that a driver is given.
pub(crate) struct Launch<'a> {
    pub roster: &'a Roster,
    pub vm: &'a Vm,
    /// Those that it asks for, as far as there are cores for them.
    pub threads: u16,
    pub home: &'a Home,
    pub engine: &'a Engine,
    pub model: &'a Model,
    pub header: &'a Header,
    pub settings: &'a Settings,
    pub dir: &'a Path,
    pub group: &'a Arc<ProcessGroup>,
}

impl Launch<'_> {
    pub fn ctx(&self) -> u32 {
        self.settings.ctx(self.header.context_length())
    }

    pub fn hardware(&self) -> Result<Hardware, Error> {
        Hardware::find(
            self.home,
            self.engine,
            self.settings.device,
            Effort::Prepare,
        )
    }

    /// Says what computes: in the VM's log, and to the user unless that is no news.
    pub fn report(&self, choice: &impl Display) {
        static LAST: Mutex<String> = Mutex::new(String::new());
        let text = format!("Computing {choice}");
        self.group.log.add("nearmetal", text.as_bytes());
        let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
        if *last != text && self.settings.device != DeviceKind::Cpu {
            tracing::info!("{text}");
            *last = text;
        }
    }

    /// Keeps the model and the engine from being removed.
    fn hold(&self) -> Result<Vec<Lock>, Error> {
        let mut held = self.model.hold()?;
        held.extend(Lock::share(self.engine.dir())?);
        Ok(held)
    }

    /// llama-server as a host process that may read the model and listen on its socket.
    fn server(&self) -> Result<jail::Command, Error> {
        let mut command = self.engine.command(engine::SERVER);
        for (name, path) in server::files(self) {
            let link = self.dir.join(name);
            files::remove(&link)?;
            std::os::unix::fs::symlink(path, &link).at("create", &link)?;
            command.read(path);
        }
        command.listen_in(self.dir).current_dir(self.dir);
        Ok(command)
    }
}

/// What runs the guest's CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accel {
    Kvm,
    /// Hypervisor.framework, under QEMU.
    Hvf,
    /// Virtualization.framework, under Lume.
    Vz,
    Emulated,
    #[default]
    None,
}

#[derive(Debug, Default)]
pub(crate) struct Started {
    pub accel: Accel,
    pub guest_memory: Option<u64>,
    /// The device's, if there is one.
    pub meter: Option<File>,
    /// Its device's, if there is one.
    pub kernels: Option<Kernels>,
    /// If it can be saved.
    pub guest: Option<qemu::Guest>,
    pub is_resumed: bool,
    /// Where to keep a snapshot of it once it is up, for later starts.
    pub ready: Option<PathBuf>,
    /// What `rm` and `prune` must leave until the VM has ended.
    pub _held: Vec<Lock>,
}
