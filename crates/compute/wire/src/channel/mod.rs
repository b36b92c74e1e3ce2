//! Numbered messages through the mailbox, in strict alternation: a request, then its reply.
//!
//! A message's number is in its header, after its last byte, and in the ring of the doorbell. If
//! any of them is not the one expected, the memory or the doorbell is not what the other side
//! thinks it is, and going on would give wrong text. So every mismatch is an error.
//!
//! A ring costs an emulated guest more than half a millisecond. So where there are cores to spare,
//! each side polls the mailbox for a while after it has sent, and the other then does not ring.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::mailbox::{self, Mailbox, PageList};

/// Requests have the first half of the mailbox, and replies the second.
pub const REQUESTS: usize = 0;
pub const REPLIES: usize = mailbox::BYTES / 2;

/// The words of a half's header: the message's number, its length, the number of the last message
/// that the sender took from the other half, and the nanoseconds since it took that.
pub const NUMBER: usize = 0;
const LENGTH: usize = 8;
const TAKEN: usize = 16;
const ELAPSED: usize = 24;
/// Not 0 if the message comes without a ring.
const SILENT: usize = 32;
/// Not 0 while the sender polls for the answer.
const POLLING: usize = 40;
const BODY: usize = 64;

/// The most bytes in one message.
pub const CAPACITY: usize = mailbox::BYTES / 2 - BODY - size_of::<u64>();

/// How many ticks a message may lie unannounced before it counts as lost. With ticks, unlike one
/// long wait, a time for which the whole host was stopped counts once.
const MAX_OVERDUE_TICKS: u32 = 10;
const TICK: Duration = Duration::from_secs(1);

/// How long a side polls: longer than a GPU's token, and than an emulated guest's graph building.
const POLL_TIME: Duration = Duration::from_millis(100);
/// The number of polls between two yields.
const SPINS: u32 = 32;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("mailbox message {got} was repeated; message {expected} was due")]
    Repeated { expected: u64, got: u64 },
    #[error("mailbox message {0} was lost")]
    Lost(u64),
    #[error("the mailbox holds message {got} in place of message {expected}")]
    Stale { expected: u64, got: u64 },
    #[error("a message of {0} bytes is over the limit of {CAPACITY}")]
    TooLong(u64),
    #[error("the other side of the mailbox has gone")]
    Closed,
    #[error("the doorbell failed: {0}")]
    Doorbell(io::Error),
    #[error(transparent)]
    Mailbox(#[from] mailbox::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            UnexpectedEof | BrokenPipe | ConnectionReset => Self::Closed,
            _ => Self::Doorbell(error),
        }
    }
}

/// Tells the device where the mailbox is. These are the first bytes on the doorbell.
pub fn announce(mut doorbell: impl Write, pages: &PageList) -> io::Result<()> {
    doorbell.write_all(pages.as_bytes())
}

/// The time between sending a message and receiving the next, split by where it went.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    /// The other side's time by its own report, capped at the whole time.
    pub other_side: Duration,
    pub transport: Duration,
}

#[derive(Debug, PartialEq)]
enum Arrival {
    Rung,
    Silent,
    Interrupted,
}

/// The state of the device's end between two requests.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ChannelState {
    pages: PageList,
    /// The number of requests that have been answered.
    exchanges: u64,
}

#[derive(Debug)]
pub struct Channel {
    mailbox: Mailbox,
    pages: PageList,
    doorbell: File,
    outgoing: usize,
    incoming: usize,
    sent: u64,
    taken: u64,
    /// Bytes of the next outgoing message that are written so far.
    written: usize,
    sent_at: Instant,
    taken_at: Instant,
    /// Whether to poll the mailbox after a message. With `None`, it does if the other side did.
    polls: Option<bool>,
    polling: bool,
}

impl Channel {
    /// The guest's end. The mailbox must have been [`announce`]d.
    pub fn guest(memory: impl AsFd, doorbell: OwnedFd) -> Result<Self, Error> {
        Ok(Self::new(
            Mailbox::map(memory)?,
            doorbell.into(),
            REQUESTS,
            REPLIES,
        ))
    }

    /// The device's end. Waits until the guest has said which pages of `memory` are the mailbox.
    pub fn device(memory: impl AsFd, doorbell: OwnedFd) -> Result<Self, Error> {
        let mut doorbell = File::from(doorbell);
        let mut start = ChannelState::default();
        doorbell.read_exact(start.pages.as_mut_bytes())?;
        Self::resume(memory, doorbell.into(), start)
    }

    /// The device's end, for a guest that has been restored along with its mailbox.
    pub fn resume(memory: impl AsFd, doorbell: OwnedFd, at: ChannelState) -> Result<Self, Error> {
        let mailbox = Mailbox::gather(memory, &at.pages)?;
        // No guest gets that far, and the count must not overflow.
        let exchanges = at.exchanges.min(u64::MAX / 2);
        Ok(Self {
            pages: at.pages,
            sent: exchanges,
            taken: exchanges,
            ..Self::new(mailbox, doorbell.into(), REPLIES, REQUESTS)
        })
    }

    /// The state to save. `None` while a message is in transit, as its ring could not be saved.
    pub fn position(&self) -> Option<ChannelState> {
        self.unannounced().is_none().then_some(ChannelState {
            pages: self.pages,
            exchanges: self.taken,
        })
    }

    fn new(mailbox: Mailbox, doorbell: File, outgoing: usize, incoming: usize) -> Self {
        Self {
            mailbox,
            pages: mailbox::IN_ORDER,
            doorbell,
            outgoing,
            incoming,
            sent: 0,
            taken: 0,
            written: 0,
            sent_at: Instant::now(),
            taken_at: Instant::now(),
            polls: None,
            polling: false,
        }
    }

    /// Says whether to spend a core on polling, to spare both sides the doorbell. The other side follows.
    pub fn allow_polling(&mut self, polls: bool) {
        self.polls = Some(polls);
    }

    pub fn room(&self) -> usize {
        CAPACITY - self.written
    }

    /// Adds to the next message.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() > self.room() {
            return Err(Error::TooLong((self.written + bytes.len()) as u64));
        }
        self.mailbox
            .copy_in(self.outgoing + BODY + self.written, bytes);
        self.written += bytes.len();
        Ok(())
    }

    /// Completes the message, and rings unless the other side is polling.
    pub fn send(&mut self) -> Result<(), Error> {
        self.sent += 1;
        let length = std::mem::take(&mut self.written);
        self.mailbox
            .copy_in(self.outgoing + BODY + length, self.sent.as_bytes());
        self.mailbox.store(self.outgoing + LENGTH, length as u64);
        self.sent_at = Instant::now();
        let elapsed = (self.sent_at - self.taken_at).as_nanos();
        let elapsed = elapsed.try_into().unwrap_or(u64::MAX);
        self.mailbox.store(self.outgoing + ELAPSED, elapsed);
        let silent = self.mailbox.load(self.incoming + POLLING) != 0;
        self.mailbox.store(self.outgoing + SILENT, silent.into());
        self.set_polling(self.polls.unwrap_or(silent));
        self.mailbox.store(self.outgoing + NUMBER, self.sent);
        if !silent {
            self.doorbell.write_all(self.sent.as_bytes())?;
        }
        Ok(())
    }

    fn set_polling(&mut self, polling: bool) {
        self.polling = polling;
        self.mailbox.store(self.outgoing + POLLING, polling.into());
    }

    /// Waits for the next message, and returns its length.
    pub fn receive(&mut self) -> Result<usize, Error> {
        // In a guest, a timer would cost time at every token.
        if !self.polling || self.await_message(TICK, None)? == Arrival::Rung {
            self.take_ring()?;
        }
        self.take_message()
    }

    /// Like [`Self::receive`], but notices a ring that never arrives, in either direction. Returns
    /// `None` if `other` can be read first.
    pub fn receive_unless(
        &mut self,
        other: Option<BorrowedFd<'_>>,
    ) -> Result<Option<usize>, Error> {
        match self.await_message(TICK, other)? {
            Arrival::Interrupted => return Ok(None),
            Arrival::Rung => self.take_ring()?,
            Arrival::Silent => {}
        }
        self.take_message().map(Some)
    }

    fn take_ring(&mut self) -> Result<(), Error> {
        let expected = self.taken + 1;
        let mut got = 0u64;
        self.doorbell.read_exact(got.as_mut_bytes())?;
        match got.cmp(&expected) {
            Ordering::Less => Err(Error::Repeated { expected, got }),
            Ordering::Equal => Ok(()),
            Ordering::Greater => Err(Error::Lost(expected)),
        }
    }

    fn take_message(&mut self) -> Result<usize, Error> {
        let expected = self.taken + 1;
        let fresh = |got| {
            if got == expected {
                Ok(())
            } else {
                Err(Error::Stale { expected, got })
            }
        };
        fresh(self.mailbox.load(self.incoming + NUMBER))?;
        let claimed = self.mailbox.load(self.incoming + LENGTH);
        let length = usize::try_from(claimed)
            .ok()
            .filter(|&n| n <= CAPACITY)
            .ok_or(Error::TooLong(claimed))?;
        let mut seal = 0u64;
        self.read(length, seal.as_mut_bytes());
        fresh(seal)?;
        (self.taken, self.taken_at) = (expected, Instant::now());
        self.mailbox.store(self.outgoing + TAKEN, expected);
        Ok(length)
    }

    fn await_message(
        &mut self,
        tick: Duration,
        other: Option<BorrowedFd<'_>>,
    ) -> Result<Arrival, Error> {
        // The other side may have seen us polling just before we stopped, so we soon look again.
        let mut wait = if self.polling { tick / 1024 } else { tick };
        if self.polling {
            self.poll_mailbox();
        }
        let mut overdue = 0;
        loop {
            if self.has_message() && self.mailbox.load(self.incoming + SILENT) != 0 {
                return Ok(Arrival::Silent);
            }
            let timeout = Timespec::try_from(wait).expect("a tick is short");
            let doorbell = self.doorbell.as_fd();
            let mut fds = [doorbell, other.unwrap_or(doorbell)]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            match poll(&mut fds[..=usize::from(other.is_some())], Some(&timeout)) {
                Ok(0) => {}
                Ok(_) if fds[0].revents().is_empty() => return Ok(Arrival::Interrupted),
                Ok(_) => return Ok(Arrival::Rung),
                Err(rustix::io::Errno::INTR) => continue,
                Err(errno) => return Err(io::Error::from(errno).into()),
            }
            match self.unannounced().filter(|_| wait == tick) {
                Some(number) if overdue == MAX_OVERDUE_TICKS => return Err(Error::Lost(number)),
                Some(_) => overdue += 1,
                None => overdue = 0,
            }
            wait = tick.min(2 * wait);
        }
    }

    fn poll_mailbox(&mut self) {
        let start = Instant::now();
        loop {
            // Yield at least once: on a guest's one CPU, this sends the last token to its client.
            std::thread::yield_now();
            // Spin hints leave the core to its other hardware thread, which may be the other side.
            for _ in 0..SPINS {
                if self.has_message() {
                    return;
                }
                std::hint::spin_loop();
            }
            if start.elapsed() > POLL_TIME {
                return self.set_polling(false);
            }
        }
    }

    fn has_message(&self) -> bool {
        self.mailbox.load(self.incoming + NUMBER) != self.taken
    }

    /// The number of a message that is in the mailbox, and that its reader has not taken.
    fn unannounced(&self) -> Option<u64> {
        if self.has_message() {
            Some(self.taken + 1)
        } else {
            (self.mailbox.load(self.incoming + TAKEN) != self.sent).then_some(self.sent)
        }
    }

    /// The pause before the message that was last received.
    pub fn pause(&self) -> Pause {
        let whole = self.taken_at.saturating_duration_since(self.sent_at);
        let other_side = whole.min(Duration::from_nanos(
            self.mailbox.load(self.incoming + ELAPSED),
        ));
        Pause {
            other_side,
            transport: whole - other_side,
        }
    }

    /// Copies out part of the message that was last received.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.mailbox.copy_out(self.incoming + BODY + offset, bytes);
    }
}

#[cfg(test)]
mod tests;
