//! How the host lends a device one prompt file. A device can open no other.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use zerocopy::IntoBytes;

/// A prompt file, and the terms on which the guest may use it.
#[derive(Debug)]
pub struct Offer {
    pub file: File,
    /// The bytes that may be read or written.
    pub bytes: u64,
    /// Whether the file is for writing. Otherwise it is for reading.
    pub writes: bool,
}

impl Offer {
    /// Sends the offer. It never waits for a device that has left earlier ones unread.
    pub fn send(&self, socket: &UnixStream) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut rights, file) = (SendAncillaryBuffer::new(&mut space), [self.file.as_fd()]);
        rights.push(SendAncillaryMessage::ScmRights(&file));
        let terms = [self.bytes, self.writes.into()];
        let message = [IoSlice::new(terms.as_bytes())];
        sendmsg(socket, &message, &mut rights, SendFlags::DONTWAIT)?;
        Ok(())
    }

    /// The latest of the offers that have arrived. Earlier ones are closed.
    pub fn latest(socket: &UnixStream) -> Option<Self> {
        std::iter::from_fn(|| Self::receive(socket)).last()
    }

    fn receive(socket: &UnixStream) -> Option<Self> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut rights, mut terms) = (RecvAncillaryBuffer::new(&mut space), [0u64; 2]);
        let mut message = [IoSliceMut::new(terms.as_mut_bytes())];
        recvmsg(socket, &mut message, &mut rights, RecvFlags::DONTWAIT).ok()?;
        let RecvAncillaryMessage::ScmRights(mut files) = rights.drain().next()? else {
            return None;
        };
        Some(Self {
            file: files.next()?.into(),
            bytes: terms[0],
            writes: terms[1] != 0,
        })
    }
}
