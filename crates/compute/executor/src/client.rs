//! The device's end of its link to the executor, which it trusts.

use std::cell::RefCell;
use std::fs::File;
use std::time::{Duration, Instant};

use control::Meter;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Error;
use crate::link::{Link, Side};
use crate::protocol::{Answer, Command, DATA_BYTES, MESSAGE_BYTES, Reply};

/// How long a device that polls watches for a reply before it sleeps: longer than a GPU's pass.
const POLL_TIME: Duration = Duration::from_millis(20);
/// How often a device that sleeps tells its meter whether it waits for its turn.
const TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

#[derive(Debug)]
pub struct Client(RefCell<State>);

#[derive(Debug)]
struct State {
    link: Link,
    polls: bool,
    meter: Option<File>,
    /// The commands that have not been sent.
    queued: Vec<u8>,
    usage: Usage,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The time spent on replies, less what the executor has charged for.
    pub waited: Duration,
    pub bytes_read: u64,
    /// The requests whose steps were in a pass with another VM's.
    pub shared: u64,
}

impl Client {
    /// A client that `polls` spends a core on hearing of a reply sooner, unless the executor is crowded.
    pub fn new(link: control::Link, polls: bool, meter: Option<File>) -> Result<Self, Error> {
        Ok(Self(RefCell::new(State {
            link: Link::new(link, Side::Device)?,
            polls,
            meter,
            queued: Vec::new(),
            usage: Usage::default(),
        })))
    }

    /// The start of the data area, which the executor uses only while a reply is awaited.
    pub fn data(&self) -> *mut u8 {
        self.0
            .borrow()
            .link
            .data(0, DATA_BYTES)
            .expect("that is all of it")
    }

    /// Queues a command. Earlier ones may be sent to make room.
    pub fn queue(&self, command: &Command) -> Result<(), Error> {
        let bytes = postcard::to_stdvec(command).expect("a vector has room");
        lower::model::need(bytes.len() <= MESSAGE_BYTES, "a command of over 4 MiB")?;
        if self.0.borrow().queued.len() + bytes.len() > MESSAGE_BYTES {
            self.finish()?;
        }
        self.0.borrow_mut().queued.extend(bytes);
        Ok(())
    }

    /// Sends the queued commands and one more, and returns its answer.
    pub fn ask(&self, command: &Command) -> Result<Answer, Error> {
        self.queue(command).and_then(|()| self.finish())
    }

    /// Sends the queued commands, and waits until they are done.
    pub fn finish(&self) -> Result<Answer, Error> {
        let message = std::mem::take(&mut self.0.borrow_mut().queued);
        match message.is_empty() {
            true => Ok(Answer::Nothing),
            false => self.exchange(&message),
        }
    }

    /// Sends any bytes as a message, and waits for the reply.
    pub fn exchange(&self, message: &[u8]) -> Result<Answer, Error> {
        let (state, start) = (&mut *self.0.borrow_mut(), Instant::now());
        let polls = state.polls && !state.link.is_crowded();
        state.link.set_awake(polls);
        state.link.post(message);
        let reply = state.wait(start, polls)?;
        let reply: Reply = postcard::from_bytes(&reply).map_err(std::io::Error::other)?;
        state.usage.waited += start.elapsed().saturating_sub(reply.charge.time);
        state.usage.bytes_read += reply.charge.bytes_read;
        state.usage.shared += u64::from(reply.charge.has_shared);
        reply.outcome.map_err(Error::Answer)
    }

    /// Whether too many of the executor's VMs are busy for each to poll.
    pub fn is_crowded(&self) -> bool {
        self.0.borrow().link.is_crowded()
    }

    /// The usage since the last call.
    pub fn take_usage(&self) -> Usage {
        std::mem::take(&mut self.0.borrow_mut().usage)
    }
}

impl State {
    fn wait(&mut self, start: Instant, polls: bool) -> Result<Vec<u8>, Error> {
        while polls && !self.link.has_message() && start.elapsed() < POLL_TIME {
            (0..32).for_each(|_| std::hint::spin_loop());
            std::thread::yield_now();
        }
        self.link.set_awake(false);
        let (mut is_open, mut was_waiting) = (true, false);
        loop {
            let reply = self.link.take();
            if reply.is_none() && is_open {
                let mut fds = [PollFd::new(&self.link, PollFlags::IN)];
                let ready = rustix::io::retry_on_intr(|| poll(&mut fds, Some(&TICK)));
                if ready.map_err(std::io::Error::from)? > 0 {
                    is_open = self.link.answer_doorbell();
                    continue;
                }
            }
            let is_waiting = reply.is_none() && self.link.is_delayed();
            if let Some(meter) = self.meter.as_ref().filter(|_| is_waiting != was_waiting) {
                Meter::publish_waiting(meter, is_waiting)?;
            }
            was_waiting = is_waiting;
            match reply {
                Some(reply) => return Ok(reply),
                None if is_open => {}
                None => return Err(Error::Ended),
            }
        }
    }
}
