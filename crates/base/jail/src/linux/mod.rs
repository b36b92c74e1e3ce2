//! The jail on Linux: Landlock decides which files, seccomp which system calls.
//!
//! All that allocates or can be explained to the user happens before the fork. What the child
//! then does to itself is in [`entry`].

mod bpf;
mod entry;
mod exec;
mod files;
mod nvidia;
mod procfs;
mod support;
mod syscalls;
mod tether;

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Child, Stdio};

use rustix::process::Signal;
use rustix::thread::CpuSet;

use self::bpf::Filter;
use self::entry::{Entry, Step};
use self::exec::Exec;
use self::files::Ruleset;
use self::tether::Tether;
use crate::{Command, Error};

pub(crate) use self::support::Support;
pub use self::tether::spawn_tethered;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the system call filter knows only x86_64 and aarch64");

pub(crate) fn spawn(command: Command) -> Result<Child, Error> {
    let support = Support::probe();
    let exec = Exec::new(&command)?;
    let granted = files::open_all(&command)?;
    let ruleset = (support.landlock.is_ok())
        .then(|| Ruleset::new(&granted, command.gpu))
        .transpose()
        .map_err(|cause| Error::Confine {
            program: command.program.clone(),
            step: "build the Landlock rules",
            cause,
        })?;
    let filter =
        (support.seccomp.is_ok()).then(|| Filter::new(&syscalls::allowed(&command, exec.cookie())));
    let mut cpus = CpuSet::new();
    command.cpus.iter().for_each(|&cpu| cpus.set(cpu));
    let mut entry = Entry {
        cpus: (cpus.count() > 0).then_some(cpus),
        tether: Tether::new(Signal::KILL),
        inherited: command.inherited,
        ruleset,
        filter,
        exec,
    };

    let mut launcher = process::Command::new(&command.program);
    launcher
        .stdin(Stdio::null())
        .stdout(command.stdout)
        .stderr(command.stderr);
    if let Some(dir) = command.current_dir {
        // The child's failure to enter it would read as if the program were missing.
        files::open(&dir)?;
        launcher.current_dir(dir);
    }
    // SAFETY: only code between fork and exec can confine a program from its first instruction.
    // `enter` makes system calls and nothing else: it neither allocates nor locks.
    unsafe { launcher.pre_exec(move || entry.enter().map(|never| match never {})) };

    let child = tether::spawn(launcher).map_err(|error| explain(command.program, error))?;
    procfs::pin_own(child.id());
    Ok(child)
}

fn explain(program: PathBuf, error: io::Error) -> Error {
    match Step::decode(&error) {
        Some((step, cause)) => Error::Confine {
            program,
            step,
            cause,
        },
        None => Error::Start {
            program,
            cause: error,
        },
    }
}

/// Turns the result of `libc::syscall` into a `Result`, without allocating.
fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
