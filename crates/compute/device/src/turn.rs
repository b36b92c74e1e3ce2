//! How a device asks the scheduler for the hardware, and what the two say to each other.
//!
//! A device that has the hardware to itself gets a standing grant. It then only gives notice of
//! its turns and never waits, until the grant is recalled.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use libloading::os::unix::Library;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::Meter;

/// A turn ends at the first pause after this long. Starting threads for it costs about 4 ms.
pub const TURN: Duration = Duration::from_millis(40);

/// The cost of the piece between two pauses, as bytes that could be read in its time. A device that
/// is alone pauses too, or a long prompt would keep a newcomer waiting.
const SHARED_PIECE: u64 = 64 << 20;
const LONE_PIECE: u64 = 2 << 30;

/// Hardware that is shared out by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
pub enum Lane {
    Cpu,
    Card,
}

/// What is left of the graph that a device is about to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Work {
    pub bytes: u64,
    /// In its batch. A few means decoding.
    pub tokens: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
pub enum Next {
    Rest,
    /// It waits for a [`Grant`].
    Ask,
    /// It goes ahead, by its standing grant.
    Take,
}

/// From a device. It ends the turn that the device had, if any.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Notice {
    /// Bytes that it read in that turn.
    pub spent: u64,
    pub next: Next,
    pub lane: Lane,
    pub work: Work,
}

/// From the scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Grant {
    /// The turn also ends when it has read this much.
    pub bytes: u64,
    /// The most that it may compute on.
    pub threads: u64,
}

impl Grant {
    /// For this turn and all later ones.
    pub const STANDING: Self = Self {
        bytes: u64::MAX,
        threads: u64::MAX,
    };
    /// For this turn, whatever it reads.
    pub const TURN: Self = Self {
        bytes: u64::MAX - 1,
        ..Self::STANDING
    };
    /// For no turn: it only takes a standing grant back.
    pub const RECALL: Self = Self {
        bytes: 0,
        threads: 0,
    };
}

#[derive(Debug, Default)]
pub(crate) struct Turns {
    /// Without one, every turn is granted.
    scheduler: Option<UnixStream>,
    meter: Option<File>,
    standing: Option<Lane>,
    held: Option<Turn>,
    waited: Duration,
}

#[derive(Clone, Copy, Debug)]
struct Turn {
    lane: Lane,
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

    /// Waits until the device may compute, and returns the cost of the piece that it may run.
    /// `finish` waits for the work that it has begun.
    pub fn take(&mut self, lane: Lane, work: Work, finish: impl FnOnce()) -> u64 {
        let lasts = |turn: &Turn| {
            turn.lane == lane && turn.since.elapsed() < TURN && turn.spent < turn.grant.bytes
        };
        let turn = self.held.filter(lasts).unwrap_or_else(|| {
            if self.held.is_some() {
                finish();
            }
            // The scheduler went with its gateway. That is no reason for this VM to end.
            let grant = self.ask(lane, work).unwrap_or_else(|_| {
                self.scheduler = None;
                Grant::STANDING
            });
            self.standing = (grant == Grant::STANDING).then_some(lane);
            Turn {
                lane,
                since: Instant::now(),
                grant,
                spent: 0,
            }
        });
        self.held = Some(turn);
        match (lane, turn.grant) {
            // A card compiles a graph whole.
            (Lane::Card, _) => u64::MAX,
            (Lane::Cpu, Grant::STANDING) => LONE_PIECE,
            (Lane::Cpu, Grant { bytes, .. }) => SHARED_PIECE.min(bytes - turn.spent),
        }
    }

    /// The most that the present turn allows.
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

    /// Since the last [`Self::give_back`].
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Ends the turn, if it has one. Returns how long it has waited since the last call.
    pub fn give_back(&mut self) -> Duration {
        if let Some(turn) = self.held {
            // A failure shows at the next turn.
            drop(self.notify(Next::Rest, turn.lane, Work::default()));
        }
        std::mem::take(&mut self.waited)
    }

    fn ask(&mut self, lane: Lane, work: Work) -> io::Result<Grant> {
        if self.standing.is_some() && self.is_recalled()? {
            self.standing = None;
        }
        if self.standing == Some(lane) {
            self.notify(Next::Take, lane, work)?;
            return Ok(Grant::STANDING);
        }
        let start = Instant::now();
        self.notify(Next::Ask, lane, work)?;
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

    /// A recall is all that can come unasked. It is read along with the next grant.
    fn is_recalled(&self) -> io::Result<bool> {
        let mut fds = [PollFd::new(self.link()?, PollFlags::IN)];
        Ok(rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))? > 0)
    }

    fn notify(&mut self, next: Next, lane: Lane, work: Work) -> io::Result<()> {
        let ended = self.held.take();
        if self.standing.is_none() && ended.is_some_and(|turn| turn.lane == Lane::Cpu) {
            dismiss_threads();
        }
        let notice = Notice {
            spent: ended.map_or(0, |turn| turn.spent),
            next,
            lane,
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

/// OpenMP's threads spin for milliseconds after a graph, on cores that are now another device's.
fn dismiss_threads() {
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
