//! Short messages that carry descriptors. Neither side ever waits.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Room for the most descriptors of a message.
const SPACE: usize = rustix::cmsg_space!(ScmRights(2));

pub fn send(
    socket: &UnixStream,
    terms: &(impl IntoBytes + Immutable),
    fds: &[BorrowedFd],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(fds));
    let message = [IoSlice::new(terms.as_bytes())];
    sendmsg(socket, &message, &mut rights, SendFlags::DONTWAIT)?;
    Ok(())
}

/// The next message. `None` if there is none, or if it has not `N` descriptors.
pub fn receive<T: FromBytes + IntoBytes, const N: usize>(
    socket: &UnixStream,
) -> Option<(T, [OwnedFd; N])> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let (mut rights, mut terms) = (RecvAncillaryBuffer::new(&mut space), T::new_zeroed());
    let mut message = [IoSliceMut::new(terms.as_mut_bytes())];
    recvmsg(socket, &mut message, &mut rights, RecvFlags::DONTWAIT).ok()?;
    let RecvAncillaryMessage::ScmRights(fds) = rights.drain().next()? else {
        return None;
    };
    Some((terms, Vec::from_iter(fds).try_into().ok()?))
}
