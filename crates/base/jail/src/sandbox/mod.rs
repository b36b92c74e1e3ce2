//! The part of the Mac's jail that needs only text and POSIX, so that Linux can test it.

mod profile;
#[cfg(test)]
mod tests;
pub mod watcher;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Child, Stdio};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Resource, Rlimit, setrlimit};

use self::profile::Profile;
use self::watcher::{StopSignal, Watcher};
use crate::{Command, Error};

/// The inputs that only macOS itself can supply.
pub struct System<'a> {
    /// `sandbox-exec`, if it works. It confines itself and then becomes the program.
    pub launcher: Option<&'a Path>,
    /// Where the system's frameworks keep this user's caches, by its real path.
    pub user_cache: Option<&'a Path>,
    pub descriptors: watcher::CountFds,
}

pub fn spawn(command: Command, system: &System<'_>) -> Result<Child, Error> {
    // Built without a launcher too, so that a wrong path is the same error on every Mac.
    let profile = Profile::new(&command, system.user_cache)?;
    let mut launcher = process::Command::new(system.launcher.unwrap_or(&profile.program));
    if system.launcher.is_some() {
        launcher.args(profile.arguments());
    }
    launcher
        .args(command.args)
        .env_clear()
        .envs(command.env)
        .current_dir(&profile.working_dir)
        .stdin(Stdio::null())
        .stdout(command.stdout)
        .stderr(command.stderr);
    let inherited = command.inherited;
    let start = || {
        let watcher = Watcher::new(&mut launcher, StopSignal::Kill, system.descriptors)?;
        // SAFETY: only the child can set these for itself. `prepare` is async-signal-safe.
        unsafe { launcher.pre_exec(move || prepare(&inherited)) };
        watcher.spawn(launcher)
    };
    start().map_err(|cause| Error::Start {
        program: command.program,
        cause,
    })
}

/// Prepares the child. Runs after the watcher's hook has marked every descriptor close-on-exec.
fn prepare(inherited: &[OwnedFd]) -> io::Result<()> {
    // A dump would put prompts on the disk.
    let none = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    setrlimit(Resource::Core, none)?;
    for fd in inherited {
        fcntl_setfd(fd, FdFlags::empty())?;
    }
    Ok(())
}
