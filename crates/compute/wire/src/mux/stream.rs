//! One connection, and its two windows.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use super::frame::Frame;
use super::{Error, unless_blocked};

/// The most bytes in flight in one direction.
pub const WINDOW: usize = 128 << 10;

pub struct Stream {
    id: u64,
    socket: UnixStream,
    /// Bytes from the link that the socket has not taken yet.
    pending: VecDeque<u8>,
    /// Bytes that the socket has taken, and that the other side has no credit for yet.
    owed: usize,
    /// How much more we may send.
    credit: usize,
    closed: bool,
}

impl Stream {
    pub fn new(id: u64, socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            id,
            socket,
            pending: VecDeque::new(),
            owed: 0,
            credit: WINDOW,
            closed: false,
        })
    }

    pub fn may_read(&self) -> bool {
        self.credit > 0 && !self.closed
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn is_finished(&self) -> bool {
        self.closed && !self.has_pending()
    }

    pub fn deliver(&mut self, bytes: &[u8]) -> Result<(), Error> {
        if self.pending.len() + self.owed + bytes.len() > WINDOW {
            return Err(Error::Protocol("it sent more than its window"));
        }
        self.pending.extend(bytes);
        Ok(())
    }

    pub fn credit(&mut self, bytes: usize) -> Result<(), Error> {
        if bytes > WINDOW - self.credit {
            return Err(Error::Protocol(
                "it gave credit for bytes that were not sent",
            ));
        }
        self.credit += bytes;
        Ok(())
    }

    pub fn close(&mut self) {
        self.closed = true;
    }

    pub fn flush(&mut self, outbox: &mut Vec<u8>) {
        if !self.has_pending() {
            return;
        }
        let taken = match unless_blocked(self.socket.write(self.pending.as_slices().0)) {
            Ok(taken) => taken.unwrap_or(0),
            // The socket's reader has gone, but may have left an answer, which `read` forwards.
            Err(_) => self.pending.len(),
        };
        self.pending.drain(..taken);
        self.owed += taken;
        if self.owed >= WINDOW / 2 {
            Frame::Credit(std::mem::take(&mut self.owed)).encode(self.id, outbox);
        }
    }

    /// Forwards the socket's bytes, as far as the window allows.
    pub fn read(&mut self, scratch: &mut [u8], outbox: &mut Vec<u8>) {
        if !self.may_read() {
            return;
        }
        let limit = self.credit.min(scratch.len());
        match unless_blocked(self.socket.read(&mut scratch[..limit])) {
            Ok(None) => {}
            Ok(Some(0)) | Err(_) => {
                Frame::Close.encode(self.id, outbox);
                self.pending.clear();
                self.close();
            }
            Ok(Some(count)) => {
                self.credit -= count;
                Frame::Data(&scratch[..count]).encode(self.id, outbox);
            }
        }
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
