//! The ways to run llama-server.

mod device;
pub mod lume;
mod native;
pub mod process;
pub mod qemu;

use std::fmt::Debug;
use std::path::PathBuf;

use files::At;
use home::{DriverKind, Home, Settings};
use parking_lot::Mutex;
use prompts::Contents;
use tempfile::NamedTempFile;

use crate::launch::Launch;
use crate::{BootInfo, Error, arguments};

pub(crate) trait Driver {
    /// Fails, before anything slow is done, if this host cannot run the driver.
    fn check_host(&self, _: &Home, _: &Settings) -> Result<(), Error> {
        Ok(())
    }

    /// Starts the processes in the launch's group, and puts a guest that can be saved in `slot`.
    /// The server then comes up on the launch's socket.
    fn start(&self, launch: &Launch<'_>, slot: &GuestSlot) -> Result<BootInfo, Error>;
}

pub(crate) fn of(kind: DriverKind) -> &'static dyn Driver {
    match kind {
        DriverKind::Qemu => &qemu::Qemu,
        DriverKind::Process => &process::Process,
        DriverKind::Native => &native::Native,
        DriverKind::Lume => &lume::Lume,
    }
}

/// A running guest. It is dropped once its processes have gone.
pub(crate) trait Guest: Debug + Send {
    /// Saves the guest, which must have no request. A guest that this breaks is stopped.
    fn save(&mut self, options: SaveOptions) -> Result<Saved, Error>;
}

/// The slot that holds a VM's guest. Stopping the VM waits for this lock.
pub(crate) type GuestSlot = Mutex<Option<Box<dyn Guest>>>;

#[derive(Debug)]
pub struct SaveOptions {
    /// The folder to write in, and the most bytes to write.
    pub folder: PathBuf,
    pub limit: u64,
    /// Whether the guest runs again afterwards.
    pub resumes: bool,
    pub contents: Contents,
}

#[derive(Debug)]
pub enum Saved {
    /// A Linux guest's snapshot file, which is deleted unless it is given a name.
    Memory(NamedTempFile),
    /// A clone of a macOS guest's disk.
    Disk(lume::DiskLock),
}

/// llama-server as a host process that may read the model and listen on its socket.
fn server_command(launch: &Launch<'_>) -> Result<jail::Command, Error> {
    let mut command = launch.engine.command(engine::SERVER);
    for (name, path) in arguments::files(launch) {
        let link = launch.dir.join(name);
        files::remove(&link)?;
        std::os::unix::fs::symlink(path, &link).at("create", &link)?;
        command.read(path);
    }
    command.listen_in(launch.dir).current_dir(launch.dir);
    Ok(command)
}
