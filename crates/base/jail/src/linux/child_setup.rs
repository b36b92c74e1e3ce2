//! The setup that the child runs between fork and exec.
//!
//! Another thread may have held any lock at the fork, the allocator's included, so everything
//! reached from [`ChildSetup::run`] must be async-signal-safe.

use std::convert::Infallible;
use std::io;
use std::os::fd::{OwnedFd, RawFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, setsid};
use rustix::thread::{
    CapabilitySet, CpuSet, capabilities, sched_setaffinity, set_capabilities, set_no_new_privs,
};

use super::bpf::Filter;
use super::checked;
use super::death_signal::DeathSignal;
use super::exec::Exec;
use super::files::Ruleset;

/// Everything that the child's setup needs, prepared by the parent.
pub(super) struct ChildSetup {
    pub cpus: Option<CpuSet>,
    pub death_signal: DeathSignal,
    pub inherited: Vec<OwnedFd>,
    pub ruleset: Option<Ruleset>,
    pub filter: Option<Filter>,
    pub exec: Exec,
}

impl ChildSetup {
    /// Confines this process and replaces it with the program.
    pub fn run(&mut self) -> io::Result<Infallible> {
        SetupStep::Session.check(setsid())?;
        if let Some(cpus) = &self.cpus {
            SetupStep::Cpus.check(sched_setaffinity(None, cpus))?;
        }
        SetupStep::CoreDumps.check(forbid_core_dumps())?;
        SetupStep::Descriptors.check(keep_only(&self.inherited))?;
        SetupStep::Privileges.check(drop_privileges())?;
        // After dropping privileges, as a change of credentials can clear the signal.
        SetupStep::DeathSignal.check(self.death_signal.attach())?;
        if let Some(ruleset) = &self.ruleset {
            SetupStep::Landlock.check(ruleset.enforce())?;
        }
        // Last, as the filter forbids most of the above.
        if let Some(filter) = &mut self.filter {
            SetupStep::Seccomp.check(filter.enforce())?;
        }
        self.exec.run()
    }
}

/// A part of [`ChildSetup::run`] that can fail.
///
/// The standard library carries one error number from the child to the parent. The step is put in
/// its upper half, so that the user learns more than "Operation not permitted".
#[derive(Clone, Copy)]
pub(super) enum SetupStep {
    Session = 1,
    Cpus,
    CoreDumps,
    Descriptors,
    Privileges,
    DeathSignal,
    Landlock,
    Seccomp,
}

impl SetupStep {
    const SHIFT: u32 = 16;
    const NAMES: [(Self, &str); 8] = [
        (Self::Session, "start a session"),
        (Self::Cpus, "keep it off the reserved cores"),
        (Self::CoreDumps, "turn core dumps off"),
        (Self::Descriptors, "mark our descriptors close-on-exec"),
        (Self::Privileges, "drop privileges"),
        (Self::DeathSignal, "set the parent-death signal"),
        (Self::Landlock, "apply the Landlock rules"),
        (Self::Seccomp, "apply the seccomp filter"),
    ];

    fn check<T>(self, result: Result<T, impl Into<io::Error>>) -> io::Result<T> {
        result.map_err(|error| {
            let errno = error.into().raw_os_error().unwrap_or(libc::EINVAL);
            io::Error::from_raw_os_error((self as i32) << Self::SHIFT | errno)
        })
    }

    /// The name of the step that failed and its cause, if `error` came from a step.
    pub fn decode(error: &io::Error) -> Option<(&'static str, io::Error)> {
        let code = error.raw_os_error()?;
        let (_, name) = Self::NAMES
            .into_iter()
            .find(|(step, _)| *step as i32 == code >> Self::SHIFT)?;
        let errno = code & ((1 << Self::SHIFT) - 1);
        Some((name, io::Error::from_raw_os_error(errno)))
    }
}

/// Turns core dumps off, as a dump would put prompts on the disk.
fn forbid_core_dumps() -> io::Result<()> {
    // When dumps are piped to a crash handler, the kernel ignores a limit of 0 but obeys 1.
    let ceiling = getrlimit(Resource::Core).maximum;
    let limit = Some(ceiling.map_or(1, |ceiling| ceiling.min(1)));
    setrlimit(
        Resource::Core,
        Rlimit {
            current: limit,
            maximum: limit,
        },
    )?;
    // A handler behind a socket ignores every limit, so leave memory out of any dump as well.
    // The file is absent from kernels that cannot dump.
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    if let Ok(filter) = rustix::fs::open(c"/proc/self/coredump_filter", flags, Mode::empty()) {
        rustix::io::write(filter, b"0")?;
    }
    Ok(())
}

/// Lets only the standard streams and `inherited` survive the exec.
///
/// The rest are marked, not closed: a failure is reported through one of them.
fn keep_only(inherited: &[OwnedFd]) -> io::Result<()> {
    const FIRST: RawFd = libc::STDERR_FILENO + 1;

    // SAFETY: no safe wrapper exists. The call takes integers and closes nothing.
    let marked = checked(unsafe {
        libc::syscall(
            libc::SYS_close_range,
            FIRST,
            RawFd::MAX,
            libc::CLOSE_RANGE_CLOEXEC,
        )
    });
    if marked.is_err() {
        // Before Linux 5.11, or in a container that filters the call.
        let limit = getrlimit(Resource::Nofile).current;
        let end = limit.and_then(|limit| RawFd::try_from(limit).ok());
        for fd in FIRST..end.unwrap_or(RawFd::MAX) {
            // SAFETY: the safe wrappers need a descriptor known to be open. `F_SETFD` touches no
            // memory, and fails harmlessly on one that is not.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    for fd in inherited {
        fcntl_setfd(fd, FdFlags::empty())?;
    }
    Ok(())
}

/// Drops privileges. Root keeps one capability, so that a file it grants is usable whoever owns it.
/// With `no_new_privs` set, the exec does not give the others back.
fn drop_privileges() -> io::Result<()> {
    set_no_new_privs(true)?;
    let mut sets = capabilities(None)?;
    sets.effective &= CapabilitySet::DAC_OVERRIDE;
    sets.permitted &= CapabilitySet::DAC_OVERRIDE;
    sets.inheritable = CapabilitySet::empty();
    Ok(set_capabilities(None, sets)?)
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_step_and_its_cause_fit_in_one_error_number() {
        for (step, name) in SetupStep::NAMES {
            let error = step.check::<()>(Err(Errno::TOOBIG)).unwrap_err();
            let (decoded, cause) = SetupStep::decode(&error).unwrap();
            assert_eq!((decoded, cause.raw_os_error()), (name, Some(libc::E2BIG)));
        }
        assert!(SetupStep::decode(&Errno::NOENT.into()).is_none());
    }
}
