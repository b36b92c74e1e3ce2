//! The jail on a Mac: what [`sandbox`] needs from the system itself.

mod support;

use std::ffi::{CStr, OsStr};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child};

pub(crate) use self::support::Support;
use crate::sandbox::watcher::{StopSignal, Watcher};
use crate::sandbox::{self, System};
use crate::{Command, Error};

pub(crate) fn spawn(command: Command) -> Result<Child, Error> {
    let user_cache = command.gpu.then(user_cache).flatten();
    let system = System {
        launcher: support::launcher().ok(),
        user_cache: user_cache.as_deref(),
        descriptors,
    };
    sandbox::spawn(command, &system)
}

/// Starts a trusted tool, **unconfined**. It gets `SIGTERM` when this process ends, however that
/// happens, and so do its own children.
pub fn spawn_with_death_signal(mut command: process::Command) -> io::Result<Child> {
    Watcher::new(&mut command, StopSignal::Terminate, descriptors)?.spawn(command)
}

/// The size of this process's descriptor table. The limit can be a thousand times more.
fn descriptors() -> RawFd {
    let mut info = MaybeUninit::<libc::proc_bsdinfo>::zeroed();
    let size = size_of_val(&info).try_into().unwrap_or(0);
    // SAFETY: these are plain system calls. At most `size` bytes are written, to a structure that
    // is all integers.
    unsafe {
        let out = info.as_mut_ptr().cast();
        if libc::proc_pidinfo(libc::getpid(), libc::PROC_PIDTBSDINFO, 0, out, size) == size {
            info.assume_init().pbi_nfiles.cast_signed()
        } else {
            libc::getdtablesize()
        }
    }
}

fn user_cache() -> Option<PathBuf> {
    let mut path = [0_u8; libc::PATH_MAX as usize];
    let (out, capacity) = (path.as_mut_ptr().cast(), path.len());
    // SAFETY: no safe wrapper exists. At most `capacity` bytes are written.
    unsafe { libc::confstr(libc::_CS_DARWIN_USER_CACHE_DIR, out, capacity) };
    // After a failure the path is empty, which names no folder.
    let path = CStr::from_bytes_until_nul(&path).ok()?.to_bytes();
    Path::new(OsStr::from_bytes(path)).canonicalize().ok()
}
