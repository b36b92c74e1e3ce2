//! Queues commands in the mailbox, and rings only when an answer is needed.

use wire::boot::{DOORBELL_FD, MAILBOX_FD};
use wire::channel::{CAPACITY, Channel};
use wire::message::{ALIGN, Address, Draw, Fixed, Read, ReadLogits, Run, Write};
use zerocopy::{FromBytes, IntoBytes};

use crate::logit_rows::LogitRows;
use crate::{fatal, inherited};

pub struct Link {
    channel: Channel,
    /// The destinations of the queued reads, in order.
    reads: Vec<Destination>,
    read_bytes: usize,
    /// Whether anything is queued that a caller may wait for.
    busy: bool,
    /// The logits in the last reply, if they have not all been copied.
    logits: Option<LogitRows>,
}

enum Destination {
    Bytes(*mut [u8]),
    /// Logits, and the size of their answer.
    Logits(LogitRows, usize),
}

// SAFETY: the caller of `read_later` lends the memory to whichever thread completes the read.
unsafe impl Send for Destination {}

impl Link {
    pub fn open() -> Self {
        let channel = Channel::guest(inherited(MAILBOX_FD), inherited(DOORBELL_FD));
        Self {
            channel: channel.unwrap_or_else(|error| fatal(error)),
            reads: Vec::new(),
            read_bytes: 0,
            busy: false,
            logits: None,
        }
    }

    /// Queues a command that has no answer.
    pub fn queue<C: Fixed>(&mut self, command: &C, tail: &[u8]) {
        if C::encoded_len(tail.len()) > self.channel.room() {
            self.exchange();
        }
        command.encode(tail, |bytes| {
            self.channel
                .write(bytes)
                .unwrap_or_else(|error| fatal(error))
        });
    }

    pub fn run(&mut self, slot: u64) {
        self.queue(&Run { slot }, &[]);
        self.busy = true;
    }

    pub fn write(&mut self, to: Address, bytes: &[u8]) {
        let most = CAPACITY - Write::encoded_len(ALIGN);
        for (index, chunk) in bytes.chunks(most).enumerate() {
            self.queue(
                &Write {
                    to: to.plus(index * most),
                },
                chunk,
            );
        }
    }

    /// # Safety
    /// `size` bytes at `data` must be writable, and left alone, until the next [`Self::wait`].
    pub unsafe fn read_later(&mut self, from: Address, data: *mut u8, size: usize) {
        for start in (0..size).step_by(CAPACITY) {
            let size = CAPACITY.min(size - start);
            let read = Read {
                from: from.plus(start),
                size: size as u64,
            };
            let to = std::ptr::slice_from_raw_parts_mut(data.wrapping_add(start), size);
            self.queue_read(&read, &[], size, Destination::Bytes(to));
        }
    }

    /// Queues a read of logits that may stay in the reply. False if they are too many for that.
    pub fn read_logits_later(&mut self, from: Address, rows: LogitRows, draws: &[Draw]) -> bool {
        let size = rows.bytes() as u64;
        let read = ReadLogits { from, size };
        let Some(size) = read.answer_len(draws.len()) else {
            return false;
        };
        self.queue_read(
            &read,
            draws.as_bytes(),
            size,
            Destination::Logits(rows, size),
        );
        true
    }

    fn queue_read(&mut self, read: &impl Fixed, tail: &[u8], size: usize, to: Destination) {
        if self.read_bytes + size > CAPACITY {
            self.exchange();
        }
        self.queue(read, tail);
        self.reads.push(to);
        self.read_bytes += size;
        self.busy = true;
    }

    /// The logits in the last reply, and the channel to read them from.
    pub fn logits(&mut self) -> Option<(&mut LogitRows, &Channel)> {
        Some((self.logits.as_mut()?, &self.channel))
    }

    pub fn copy_logits(&mut self) {
        if let Some(rows) = self.logits.take() {
            rows.copy_all(&self.channel);
        }
    }

    /// Drops the logits of the context at that address, which will not read them.
    pub fn drop_logits(&mut self, context: usize) {
        self.logits.take_if(|rows| rows.context == context);
    }

    /// Completes the queued graphs and reads. Writes alone stay queued: ggml waits before it copies
    /// each input, and nothing can see a write before the next graph or read.
    pub fn wait(&mut self) {
        if self.busy {
            self.exchange();
        }
    }

    pub fn ask<A: FromBytes>(&mut self, command: &impl Fixed, tail: &[u8]) -> A {
        A::read_from_bytes(&self.ask_bytes(command, tail))
            .unwrap_or_else(|_| fatal("an answer has the wrong size"))
    }

    pub fn ask_bytes(&mut self, command: &impl Fixed, tail: &[u8]) -> Vec<u8> {
        self.wait();
        self.queue(command, tail);
        let mut answer = vec![0; self.round_trip()];
        self.channel.read(0, &mut answer);
        answer
    }

    /// Sends all that is queued, and completes the reads.
    pub fn exchange(&mut self) {
        if self.round_trip() != std::mem::take(&mut self.read_bytes) {
            fatal("the device answered other reads than were asked");
        }
        let mut offset = 0;
        for destination in self.reads.drain(..) {
            // Only the last read may be left in the reply, as a later one can have the same destination.
            if let Some(rows) = self.logits.take() {
                rows.copy_all(&self.channel);
            }
            match destination {
                Destination::Bytes(data) => {
                    // SAFETY: the caller of `read_later` lent us this memory until now.
                    self.channel.read(offset, unsafe { &mut *data });
                    offset += data.len();
                }
                Destination::Logits(rows, size) => {
                    self.logits.insert(rows).arrive(offset);
                    offset += size;
                }
            }
        }
        self.busy = false;
    }

    fn round_trip(&mut self) -> usize {
        self.copy_logits();
        self.channel
            .send()
            .and_then(|()| self.channel.receive())
            .unwrap_or_else(|error| fatal(error))
    }
}
