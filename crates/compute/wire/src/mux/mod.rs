//! Many connections over one byte stream.
//!
//! The host accepts connections on a Unix socket, and for each the guest connects to its server.
//! Each direction of each connection has its own window, so a client that stops reading holds up no
//! other client, and neither side can make the other buffer without bound.

mod frame;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use frame::{Frame, MAX_DATA};
use stream::Stream;

/// The most open streams. Further connections wait in the listener's queue.
pub const MAX_STREAMS: usize = 256;

/// The outbox size at which connections are no longer read.
const BACKLOG: usize = 4 * MAX_DATA;

/// The outbox size that cuts off a peer that never reads. Credits are queued past the backlog.
const MAX_OUTBOX: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the other side broke the HTTP link's protocol: {0}")]
    Protocol(&'static str),
    #[error("the HTTP link failed: {0}")]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

#[derive(Debug)]
pub enum Side {
    /// Opens a stream for each connection to this listener.
    Host(UnixListener),
    /// Connects each stream to this socket.
    Guest(PathBuf),
}

/// Carries connections until the other side closes the link.
pub fn run(link: OwnedFd, side: Side) -> Result<(), Error> {
    rustix::io::ioctl_fionbio(&link, true).map_err(io::Error::from)?;
    if let Side::Host(listener) = &side {
        listener.set_nonblocking(true)?;
    }
    let mut mux = Mux {
        link: link.into(),
        side,
        streams: BTreeMap::new(),
        last_id: 0,
        inbox: Vec::new(),
        outbox: Vec::new(),
        scratch: vec![0; MAX_DATA],
    };
    loop {
        match mux.poll_once() {
            Err(Error::Io(error)) if is_closed(&error) => return Ok(()),
            other => other?,
        }
    }
}

struct Mux {
    link: File,
    side: Side,
    streams: BTreeMap<u64, Stream>,
    last_id: u64,
    /// Bytes from the link that are not a whole frame yet.
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    scratch: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Source {
    Link,
    Listener,
    Stream(u64),
}

impl Mux {
    fn poll_once(&mut self) -> Result<(), Error> {
        for (source, events) in self.wait()? {
            match source {
                Source::Link if events != PollFlags::OUT => self.read_link()?,
                Source::Link => {}
                Source::Listener => self.accept()?,
                Source::Stream(id) => self.serve(id, events != PollFlags::OUT),
            }
        }
        if !self.outbox.is_empty() {
            let written = unless_blocked(self.link.write(&self.outbox))?.unwrap_or(0);
            self.outbox.drain(..written);
        }
        if self.outbox.len() > MAX_OUTBOX {
            return Err(Error::Protocol("it has stopped reading"));
        }
        Ok(())
    }

    fn wait(&self) -> io::Result<Vec<(Source, PollFlags)>> {
        let mut sources = vec![Source::Link];
        let mut fds = vec![PollFd::new(
            &self.link,
            interest(true, !self.outbox.is_empty()),
        )];
        if let Side::Host(listener) = &self.side
            && self.streams.len() < MAX_STREAMS
        {
            sources.push(Source::Listener);
            fds.push(PollFd::new(listener, PollFlags::IN));
        }
        for (&id, stream) in &self.streams {
            let wanted = interest(
                stream.may_read() && self.outbox.len() < BACKLOG,
                stream.has_pending(),
            );
            // A hang-up is reported even if no event is requested, and would make us spin.
            if !wanted.is_empty() {
                sources.push(Source::Stream(id));
                fds.push(PollFd::new(stream, wanted));
            }
        }
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        let events = fds.iter().map(PollFd::revents);
        Ok(sources
            .into_iter()
            .zip(events)
            .filter(|(_, events)| !events.is_empty())
            .collect())
    }

    fn accept(&mut self) -> io::Result<()> {
        let Side::Host(listener) = &self.side else {
            return Ok(());
        };
        let Ok((socket, _)) = listener.accept() else {
            // We are out of descriptors, most likely. The connection waits, and the others go on.
            std::thread::sleep(Duration::from_millis(1));
            return Ok(());
        };
        self.last_id += 1;
        self.streams
            .insert(self.last_id, Stream::new(self.last_id, socket)?);
        Frame::Open.encode(self.last_id, &mut self.outbox);
        Ok(())
    }

    fn serve(&mut self, id: u64, readable: bool) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        stream.flush(&mut self.outbox);
        if readable {
            stream.read(&mut self.scratch, &mut self.outbox);
        }
        if stream.is_finished() {
            self.streams.remove(&id);
        }
    }

    fn read_link(&mut self) -> Result<(), Error> {
        match unless_blocked(self.link.read(&mut self.scratch))? {
            None => return Ok(()),
            Some(0) => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            Some(count) => self.inbox.extend_from_slice(&self.scratch[..count]),
        }
        let mut inbox = std::mem::take(&mut self.inbox);
        let mut rest = &inbox[..];
        while let Some((id, frame)) = Frame::decode(&mut rest)? {
            self.handle_frame(id, frame)?;
        }
        inbox.drain(..inbox.len() - rest.len());
        self.inbox = inbox;
        Ok(())
    }

    fn handle_frame(&mut self, id: u64, frame: Frame<'_>) -> Result<(), Error> {
        match (frame, self.streams.get_mut(&id)) {
            (Frame::Open, _) => return self.connect(id),
            // The frame crossed our `Close` in transit.
            (_, None) => return Ok(()),
            (Frame::Data(bytes), Some(stream)) => stream.deliver(bytes)?,
            (Frame::Credit(bytes), Some(stream)) => stream.credit(bytes)?,
            (Frame::Close, Some(stream)) => stream.close(),
        }
        self.serve(id, false);
        Ok(())
    }

    fn connect(&mut self, id: u64) -> Result<(), Error> {
        let Side::Guest(path) = &self.side else {
            return Err(Error::Protocol("a guest cannot open connections"));
        };
        match UnixStream::connect(path).and_then(|socket| Stream::new(id, socket)) {
            Ok(stream) => drop(self.streams.insert(id, stream)),
            // The server does not listen yet. The host's client sees that as a closed connection.
            Err(_) => Frame::Close.encode(id, &mut self.outbox),
        }
        Ok(())
    }
}

fn interest(read: bool, write: bool) -> PollFlags {
    let mut flags = PollFlags::empty();
    flags.set(PollFlags::IN, read);
    flags.set(PollFlags::OUT, write);
    flags
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
            ) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

fn is_closed(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset)
}
