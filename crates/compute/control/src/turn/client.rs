//! The device's side of scheduling: it waits for turns, and reports what it used of them.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, IntoBytes};

use super::{Demand, Grant, Next, Resource, TURN, TurnReport};
use crate::Meter;

/// The cost of a segment between preemption points, as the bytes that could be read in its time. A
/// device that is alone has such points too, or a long prompt would keep a newcomer waiting.
const SHARED_SEGMENT: u64 = 64 << 20;
const EXCLUSIVE_SEGMENT: u64 = 2 << 30;

#[derive(Debug, Default)]
pub struct Turns {
    /// Without a scheduler, every turn is granted.
    scheduler: Option<UnixStream>,
    meter: Option<File>,
    /// Stops threads that would otherwise spin on the cores of the next turn.
    release_threads: Option<fn()>,
    standing: Option<Resource>,
    held: Option<Turn>,
    waited: Duration,
}

#[derive(Clone, Copy, Debug)]
struct Turn {
    resource: Resource,
    since: Instant,
    grant: Grant,
    spent: u64,
}

impl Turns {
    pub fn new(scheduler: UnixStream, meter: Option<File>, release_threads: Option<fn()>) -> Self {
        Self {
            scheduler: Some(scheduler),
            meter,
            release_threads,
            ..Self::default()
        }
    }

    /// Waits until the device may compute, and returns the cost of the segment that it may run.
    /// `finish` waits for the work that the device has begun.
    pub fn acquire(&mut self, resource: Resource, demand: Demand, finish: impl FnOnce()) -> u64 {
        let lasts = |turn: &Turn| {
            turn.resource == resource
                && turn.since.elapsed() < TURN
                && turn.spent < turn.grant.bytes
        };
        let turn = self.held.filter(lasts).unwrap_or_else(|| {
            if self.held.is_some() {
                finish();
            }
            // The scheduler ended with its gateway, which is no reason for this VM to end.
            let grant = self.ask(resource, demand).unwrap_or_else(|_| {
                self.scheduler = None;
                Grant::STANDING
            });
            self.standing = (grant == Grant::STANDING).then_some(resource);
            Turn {
                resource,
                since: Instant::now(),
                grant,
                spent: 0,
            }
        });
        self.held = Some(turn);
        match (resource, turn.grant) {
            // A GPU compiles a graph whole.
            (Resource::Gpu, _) => u64::MAX,
            (Resource::Cpu, Grant::STANDING) => EXCLUSIVE_SEGMENT,
            (Resource::Cpu, Grant { bytes, .. }) => SHARED_SEGMENT.min(bytes - turn.spent),
        }
    }

    pub fn threads(&self) -> u32 {
        let granted = self
            .held
            .and_then(|turn| turn.grant.threads.try_into().ok());
        granted.unwrap_or(u32::MAX)
    }

    /// Whether the hardware is ours alone, so that a turn need not end with the work.
    pub fn is_standing(&self) -> bool {
        self.standing.is_some()
    }

    pub fn spend(&mut self, bytes: u64) {
        if let Some(turn) = &mut self.held {
            turn.spent = turn.spent.saturating_add(bytes);
        }
    }

    /// The time spent waiting for turns since the last [`Self::release`].
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Ends the current turn, if any.
    pub fn end(&mut self) {
        if let Some(turn) = self.held {
            // A failure shows at the next turn.
            drop(self.notify(Next::Idle, turn.resource, Demand::default()));
        }
    }

    /// Ends the current turn, and returns the time spent waiting since the last call.
    pub fn release(&mut self) -> Duration {
        self.end();
        std::mem::take(&mut self.waited)
    }

    fn ask(&mut self, resource: Resource, demand: Demand) -> io::Result<Grant> {
        if self.standing.is_some() && self.is_recalled()? {
            self.standing = None;
        }
        if self.standing == Some(resource) {
            self.notify(Next::Take, resource, demand)?;
            return Ok(Grant::STANDING);
        }
        let start = Instant::now();
        self.notify(Next::Ask, resource, demand)?;
        let publish = |flag| {
            self.meter
                .iter()
                .try_for_each(|it| Meter::publish_waiting(it, flag))
        };
        publish(true)?;
        let mut grants = std::iter::repeat_with(|| Grant::read_from_io(self.link()?));
        let grant = grants.find(|grant| !matches!(grant, Ok(Grant::RECALL)));
        publish(false)?;
        self.waited += start.elapsed();
        grant.expect("the iterator has no end")
    }

    /// Whether a recall, the only unrequested message, is waiting. It is read with the next grant.
    fn is_recalled(&self) -> io::Result<bool> {
        let mut fds = [PollFd::new(self.link()?, PollFlags::IN)];
        Ok(rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))? > 0)
    }

    fn notify(&mut self, next: Next, resource: Resource, demand: Demand) -> io::Result<()> {
        let ended = self.held.take();
        if self.standing.is_none() && ended.is_some_and(|turn| turn.resource == Resource::Cpu) {
            self.release_threads.iter().for_each(|release| release());
        }
        let notice = TurnReport {
            spent: ended.map_or(0, |turn| turn.spent),
            next,
            resource,
            demand,
        };
        self.link()?.write_all(notice.as_bytes())
    }

    fn link(&self) -> io::Result<&UnixStream> {
        self.scheduler
            .as_ref()
            .ok_or(io::ErrorKind::NotConnected.into())
    }
}
