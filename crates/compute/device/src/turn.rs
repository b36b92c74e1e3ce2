//! The device's side of scheduling: it waits for turns, and reports what it used of them.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use control::Meter;
use control::turn::{Grant, Next, Resource, TURN, TurnReport, Work};
use libloading::os::unix::Library;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, IntoBytes};

/// The cost of a segment between preemption points, as the bytes that could be read in its time. A
/// device that is alone has such points too, or a long prompt would keep a newcomer waiting.
const SHARED_SEGMENT: u64 = 64 << 20;
const EXCLUSIVE_SEGMENT: u64 = 2 << 30;

#[derive(Debug, Default)]
pub(crate) struct Turns {
    /// Without a scheduler, every turn is granted.
    scheduler: Option<UnixStream>,
    meter: Option<File>,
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
    pub fn new(scheduler: UnixStream, meter: Option<File>) -> Self {
        Self {
            scheduler: Some(scheduler),
            meter,
            ..Self::default()
        }
    }

    /// Waits until the device may compute, and returns the cost of the segment that it may run.
    /// `finish` waits for the work that the device has begun.
    pub fn acquire(&mut self, resource: Resource, work: Work, finish: impl FnOnce()) -> u64 {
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
            let grant = self.ask(resource, work).unwrap_or_else(|_| {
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

    pub fn threads(&self) -> u16 {
        let granted = self
            .held
            .and_then(|turn| turn.grant.threads.try_into().ok());
        granted.unwrap_or(u16::MAX)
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

    /// Ends the current turn, if any. Returns the time spent waiting since the last call.
    pub fn release(&mut self) -> Duration {
        if let Some(turn) = self.held {
            // A failure shows at the next turn.
            drop(self.notify(Next::Idle, turn.resource, Work::default()));
        }
        std::mem::take(&mut self.waited)
    }

    fn ask(&mut self, resource: Resource, work: Work) -> io::Result<Grant> {
        if self.standing.is_some() && self.is_recalled()? {
            self.standing = None;
        }
        if self.standing == Some(resource) {
            self.notify(Next::Take, resource, work)?;
            return Ok(Grant::STANDING);
        }
        let start = Instant::now();
        self.notify(Next::Ask, resource, work)?;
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

    fn notify(&mut self, next: Next, resource: Resource, work: Work) -> io::Result<()> {
        let ended = self.held.take();
        if self.standing.is_none() && ended.is_some_and(|turn| turn.resource == Resource::Cpu) {
            release_threads();
        }
        let notice = TurnReport {
            spent: ended.map_or(0, |turn| turn.spent),
            next,
            resource,
            work,
        };
        self.link()?.write_all(notice.as_bytes())
    }

    fn link(&self) -> io::Result<&UnixStream> {
        self.scheduler
            .as_ref()
            .ok_or(io::ErrorKind::NotConnected.into())
    }
}

/// Stops OpenMP's threads, which spin for milliseconds after a graph, on another device's cores.
fn release_threads() {
    type Pause = unsafe extern "C" fn(c_int) -> c_int;
    const SOFT: c_int = 1;
    static PAUSE: LazyLock<Option<Pause>> = LazyLock::new(|| {
        let find = |name| {
            // SAFETY: with `RTLD_NOLOAD` nothing is loaded or run, ggml keeps the library for good,
            // and that is the function's type.
            unsafe {
                let library =
                    Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
                Some(*library.get::<Pause>(b"omp_pause_resource_all").ok()?)
            }
        };
        ["libgomp.so.1", "libomp.so.5", "libomp.so"]
            .into_iter()
            .find_map(find)
    });
    if let Some(pause) = *PAUSE {
        // SAFETY: no graph is running, and OpenMP starts the threads again when one does.
        unsafe { pause(SOFT) };
    }
}
