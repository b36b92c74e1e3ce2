//! Which files a child may use, as a Landlock ruleset.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, PathBeneath, RulesetAttr, RulesetCreatedAttr,
    RulesetError, Scope, make_bitflags,
};
use rustix::fs::{Dev, Mode, OFlags, fstat, makedev};

use super::{checked, nvidia, procfs};
use crate::command::Access;
use crate::{Command, Error};

/// The ABI whose rights are all denied unless granted. An older kernel enforces the ones it has.
const NEWEST_ABI: ABI = ABI::V9;

type Rights = BitFlags<AccessFs>;

const READ: Rights = make_bitflags!(AccessFs::{ReadFile | ReadDir});
const RUN: Rights = make_bitflags!(AccessFs::{ReadFile | ReadDir | Execute});
const READ_WRITE: Rights = make_bitflags!(AccessFs::{ReadFile | WriteFile});
const DEVICE: Rights = make_bitflags!(AccessFs::{ReadFile | WriteFile | IoctlDev});
const LISTEN: Rights = make_bitflags!(AccessFs::{MakeSock});
const WRITE: Rights = make_bitflags!(AccessFs::{
    ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir | Refer
});

/// The paths that every child gets, if they exist. None reveals the user or another process.
const SYSTEM: &[(&str, Rights)] = &[
    // The kernel executes the dynamic loader, which lives among the libraries.
    ("/lib", RUN),
    ("/lib64", RUN),
    ("/usr/lib", RUN),
    ("/usr/lib64", RUN),
    ("/usr/local/lib", READ),
    ("/usr/local/lib64", READ),
    ("/etc/ld.so.cache", READ),
    ("/dev/null", READ_WRITE),
    ("/dev/zero", READ),
    ("/dev/random", READ),
    ("/dev/urandom", READ),
    ("/proc/cpuinfo", READ),
    ("/proc/meminfo", READ),
    ("/proc/sys/kernel/numa_balancing", READ),
    ("/proc/sys/vm/overcommit_memory", READ),
    ("/sys/devices/system/cpu", READ),
    ("/sys/devices/system/node", READ),
    ("/sys/kernel/mm/transparent_hugepage", READ),
];

/// A file or a tree, and the rights to it.
pub(super) struct PathRule(OwnedFd, Rights);

/// Opens every path that `command` may use. This runs without Landlock too, so that a wrong path is
/// the same error on every kernel.
pub(super) fn open_all(command: &Command) -> Result<Vec<PathRule>, Error> {
    let program = handle(&command.program).map_err(|cause| Error::Start {
        program: command.program.clone(),
        cause,
    })?;
    let mut grants = vec![PathRule(program, RUN)];
    for (path, access) in &command.grants {
        let rights = match access {
            Access::Read => READ,
            Access::Write => WRITE,
            Access::Device => DEVICE,
            Access::Listen => LISTEN,
        };
        grants.push(PathRule(open(path)?, rights));
    }
    let mut system = SYSTEM.to_vec();
    if command.gpu {
        system.extend(nvidia::SYSTEM_INFO.iter().map(|&path| (path, READ)));
        for node in nvidia::nodes(Path::new("/dev")) {
            grants.push(PathRule(open(&node)?, DEVICE));
        }
    }
    for (path, rights) in system {
        let path = Path::new(path);
        if path.exists() {
            grants.push(PathRule(open(path)?, rights));
            if path.starts_with("/proc") {
                procfs::pin(path);
            }
        }
    }
    Ok(grants)
}

/// The handles that a child must keep open for its rules to hold. A rule names an inode, and 9p, through
/// which WSL2 mounts Windows's drives, makes a new one for each lookup of a file that nobody has open.
pub(super) fn handles_to_keep(rules: Vec<PathRule>) -> impl Iterator<Item = OwnedFd> {
    // `statfs` would give the type of the server's file system.
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let devices: Vec<_> = mounts.lines().filter_map(device_if_9p).collect();
    let handles = rules.into_iter().map(|PathRule(handle, _)| handle);
    handles.filter(move |handle| fstat(handle).is_ok_and(|it| devices.contains(&it.st_dev)))
}

fn device_if_9p(mount: &str) -> Option<Dev> {
    let (fields, _) = mount.split_once(" - 9p ")?;
    let (major, minor) = fields.split(' ').nth(2)?.split_once(':')?;
    Some(makedev(major.parse().ok()?, minor.parse().ok()?))
}

/// A handle that names `path` without opening the file, or the device, behind it.
pub(super) fn open(path: &Path) -> Result<OwnedFd, Error> {
    handle(path).map_err(|cause| Error::Path {
        path: path.into(),
        cause,
    })
}

fn handle(path: impl rustix::path::Arg) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}

/// Rules that the kernel holds but does not yet enforce.
pub(super) struct Ruleset {
    fd: OwnedFd,
    own: &'static [(&'static CStr, Rights)],
}

/// A child's rights to its own entry in `/proc`. A device asks which of its pages it has touched.
/// CUDA reads about itself, and names its threads.
const OWN: &[(&CStr, Rights)] = &[
    (c"/proc/self/maps", make_bitflags!(AccessFs::{ReadFile})),
    (c"/proc/self/pagemap", make_bitflags!(AccessFs::{ReadFile})),
];
const OWN_WITH_GPU: &[(&CStr, Rights)] = &[
    (c"/proc/self", READ),
    (
        c"/proc/self/task",
        make_bitflags!(AccessFs::{WriteFile | Truncate}),
    ),
];

impl Ruleset {
    pub fn new(grants: &[PathRule], gpu: bool) -> io::Result<Self> {
        let fd = Self::build(grants).map_err(io::Error::other)?;
        Ok(Self {
            fd: fd.ok_or(io::ErrorKind::Unsupported)?,
            own: if gpu { OWN_WITH_GPU } else { OWN },
        })
    }

    fn build(grants: &[PathRule]) -> Result<Option<OwnedFd>, RulesetError> {
        let mut ruleset = landlock::Ruleset::default()
            .handle_access(AccessFs::from_all(NEWEST_ABI))?
            .handle_access(AccessNet::from_all(NEWEST_ABI))?
            .scope(Scope::from_all(NEWEST_ABI))?
            .create()?;
        for PathRule(fd, rights) in grants {
            ruleset = ruleset.add_rule(PathBeneath::new(fd, *rights))?;
        }
        Ok(ruleset.into())
    }

    /// Confines the calling process. Async-signal-safe, which the `landlock` crate does not promise.
    pub fn enforce(&self) -> io::Result<()> {
        // The child's own entry in /proc did not exist before the fork.
        for &(path, rights) in self.own {
            if let Ok(file) = handle(path) {
                // A kernel whose Landlock does not know of truncating refuses a rule that names it.
                self.allow(&file, rights)
                    .or_else(|_| self.allow(&file, rights & !AccessFs::Truncate))?;
            }
        }
        // SAFETY: no async-signal-safe wrapper exists. The call takes only integers.
        checked(unsafe {
            libc::syscall(libc::SYS_landlock_restrict_self, self.fd.as_raw_fd(), 0)
        })?;
        Ok(())
    }

    fn allow(&self, file: &OwnedFd, rights: Rights) -> io::Result<()> {
        const RULE_PATH_BENEATH: libc::c_int = 1;

        #[repr(C, packed)]
        struct PathBeneathAttr {
            allowed_access: u64,
            parent_fd: i32,
        }

        let rule = PathBeneathAttr {
            allowed_access: rights.bits(),
            parent_fd: file.as_raw_fd(),
        };
        // SAFETY: no async-signal-safe wrapper exists. `rule` has the kernel's layout for this
        // kind of rule, and is only read.
        checked(unsafe {
            libc::syscall(
                libc::SYS_landlock_add_rule,
                self.fd.as_raw_fd(),
                RULE_PATH_BENEATH,
                &raw const rule,
                0,
            )
        })?;
        Ok(())
    }
}
