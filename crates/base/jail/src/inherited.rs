//! Descriptors that a jailed child inherits.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, PoisonError};

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, SocketType, getsockname, sockopt};

use crate::Error;

/// Refuses a descriptor that the child would not receive, or could use to escape.
pub(crate) fn check(fd: &OwnedFd) -> Result<(), Error> {
    let refuse = |reason| {
        let fd = fd.as_raw_fd();
        Err(Error::Descriptor { fd, reason })
    };
    if fd.as_raw_fd() <= libc::STDERR_FILENO {
        return refuse("the number belongs to a standard stream");
    }
    // A filter cannot see the address in `sendmsg`, so the child may only hold sockets on which the
    // kernel accepts no address.
    let is_unix = || getsockname(fd).is_ok_and(|name| name.address_family() == AddressFamily::UNIX);
    match sockopt::socket_type(fd) {
        Err(Errno::NOTSOCK | Errno::BADF) => Ok(()),
        Ok(SocketType::STREAM | SocketType::SEQPACKET) if is_unix() => Ok(()),
        _ => refuse("only Unix stream and sequenced-packet sockets cannot send to a new address"),
    }
}

/// Takes ownership, in the child, of a descriptor that the parent passed with
/// [`Command::inherit`](crate::Command::inherit).
///
/// Refuses the standard streams, a closed descriptor, one that this process opened for itself,
/// and a second take.
pub fn take_inherited(fd: RawFd) -> io::Result<OwnedFd> {
    static TAKEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

    let refuse = |reason| {
        let message = format!("descriptor {fd} {reason}");
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    };
    if (libc::STDIN_FILENO..=libc::STDERR_FILENO).contains(&fd) {
        return refuse("is a standard stream");
    }
    let mut taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
    if taken.contains(&fd) {
        return refuse("was already taken");
    }
    // SAFETY: the safe wrappers need a descriptor known to be open, which is the question here.
    // `F_GETFD` touches no memory and accepts any number.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
    if flags < 0 {
        return refuse("is not open");
    }
    if flags & libc::FD_CLOEXEC != 0 {
        return refuse("was not inherited");
    }
    taken.insert(fd);
    // SAFETY: only a number crosses an exec. It is open, and has no owner: Rust opens everything
    // close-on-exec, which this is not, and `TAKEN` hands each number out once.
    let owned = unsafe { OwnedFd::from_raw_fd(fd) };
    fcntl_setfd(&owned, FdFlags::CLOEXEC)?;
    Ok(owned)
}
