//! What the running kernel can enforce.

use std::{io, ptr};

use libc::c_long;
use rustix::io::Errno;

use super::checked;
use crate::Protection;

/// Landlock's later rights: name, first ABI, first Linux, and what each stops. The seccomp filter
/// stops the same things, so these rights are defence in depth.
#[rustfmt::skip]
const LATER_RIGHTS: [(&str, c_long, &str, &str); 5] = [
    ("Landlock truncation", 3, "6.2", "emptying other files"),
    ("Landlock network", 4, "6.7", "TCP"),
    ("Landlock ioctls", 5, "6.10", "ioctls on other devices"),
    ("Landlock scopes", 6, "6.12", "signals and abstract sockets to other processes"),
    ("Landlock sockets", 9, "7.1", "connecting to Unix sockets"),
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Support {
    /// Landlock's ABI version.
    pub(super) landlock: Result<c_long, Errno>,
    pub(super) seccomp: Result<(), Errno>,
}

impl Support {
    pub fn probe() -> Self {
        let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::NOSYS);
        Self {
            landlock: landlock_abi().map_err(errno),
            seccomp: seccomp_filters().map_err(errno),
        }
    }

    pub fn report(&self) -> Vec<Protection> {
        let mut report = vec![
            Protection {
                name: "seccomp",
                active: self.seccomp.is_ok(),
                detail: match self.seccomp {
                    Ok(()) => "no network, no other programs, only listed system calls".into(),
                    Err(errno) => no_seccomp(errno),
                },
            },
            Protection {
                name: "Landlock",
                active: self.landlock.is_ok(),
                detail: match self.landlock {
                    Ok(abi) => format!("ABI {abi}: each process opens only its own files"),
                    Err(errno) => no_landlock(errno),
                },
            },
        ];
        report.extend(LATER_RIGHTS.map(|(name, since, linux, stopped)| {
            let active = self.landlock.is_ok_and(|abi| abi >= since);
            let needs = format!("needs Landlock ABI {since} (Linux {linux})");
            let detail = match (active, self.seccomp) {
                (true, _) => format!("stops {stopped}"),
                (false, Ok(())) => format!("{needs}; seccomp stops {stopped} instead"),
                (false, Err(_)) => format!("{needs}; nothing stops {stopped}"),
            };
            Protection {
                name,
                active,
                detail,
            }
        }));
        report
    }

    pub fn missing(&self) -> Vec<String> {
        let landlock = self.landlock.err().map(no_landlock);
        let seccomp = self.seccomp.err().map(no_seccomp);
        landlock.into_iter().chain(seccomp).collect()
    }
}

fn no_landlock(errno: Errno) -> String {
    let (cause, remedy) = match errno {
        Errno::OPNOTSUPP => (
            "Landlock is turned off".into(),
            "Add `landlock` to the kernel's `lsm=` boot option",
        ),
        Errno::NOSYS => (
            "this kernel has no Landlock, or a container hides it".into(),
            "Use Linux 5.13 or later with CONFIG_SECURITY_LANDLOCK, and a recent container runtime",
        ),
        _ => (
            format!("Landlock is refused: {errno}"),
            "Allow the `landlock_*` system calls in this container or service",
        ),
    };
    format!(
        "Jailed processes can read and write all of your files, and so escape, because {cause}. \
         {remedy}."
    )
}

fn no_seccomp(errno: Errno) -> String {
    format!(
        "Jailed processes can make any system call, use the network and run programs, because \
         seccomp filters are unavailable: {errno}. Use Linux 4.14 or later with \
         CONFIG_SECCOMP_FILTER, and allow the `seccomp` system call in this container or service."
    )
}

fn landlock_abi() -> io::Result<c_long> {
    const CREATE_RULESET_VERSION: u32 = 1;

    // SAFETY: the `landlock` crate keeps the version to itself. With this flag the call reads no
    // memory and creates nothing.
    checked(unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            ptr::null::<u8>(),
            0_usize,
            CREATE_RULESET_VERSION,
        )
    })
}

/// Checks for seccomp filters, by querying the newest action that our filter uses.
fn seccomp_filters() -> io::Result<()> {
    let (query, action) = (
        libc::SECCOMP_GET_ACTION_AVAIL,
        libc::SECCOMP_RET_KILL_PROCESS,
    );
    // SAFETY: no safe wrapper exists. The call reads the one `u32` and installs nothing.
    checked(unsafe { libc::syscall(libc::SYS_seccomp, query, 0, &raw const action) })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_landlock_is_reported_but_leaves_no_gap() {
        let support = Support {
            landlock: Ok(3),
            seccomp: Ok(()),
        };
        let active: Vec<_> = support.report().iter().map(|p| p.active).collect();
        assert_eq!(active, [true, true, true, false, false, false, false]);
        assert!(support.missing().is_empty());
    }

    #[test]
    fn each_gap_has_a_cause_and_a_remedy() {
        let support = Support {
            landlock: Err(Errno::OPNOTSUPP),
            seccomp: Err(Errno::INVAL),
        };
        let [landlock, seccomp] = support.missing().try_into().unwrap();
        assert!(landlock.contains("turned off") && landlock.contains("lsm="));
        assert!(seccomp.contains("Invalid argument") && seccomp.contains("CONFIG_SECCOMP_FILTER"));
        assert!(support.report().iter().all(|p| !p.active));
    }
}
