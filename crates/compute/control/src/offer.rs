//! How the host lends a device one prompt file. A device can open no other.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use crate::rights;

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
        rights::send(
            socket,
            &[self.bytes, self.writes.into()],
            &[self.file.as_fd()],
        )
    }

    /// The latest of the offers that have arrived. Earlier ones are closed.
    pub fn latest(socket: &UnixStream) -> Option<Self> {
        std::iter::from_fn(|| Self::receive(socket)).last()
    }

    fn receive(socket: &UnixStream) -> Option<Self> {
        let ([bytes, writes], [file]) = rights::receive::<[u64; 2], 1>(socket)?;
        Some(Self {
            file: file.into(),
            bytes,
            writes: writes != 0,
        })
    }
}
