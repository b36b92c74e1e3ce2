//! Gives devices their turns on the hardware. [`policy`] decides, and this carries the messages.

mod cores;
mod limiter;
mod policy;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::Builder;
use std::time::{Duration, Instant};

use control::turn::Notice;
use files::At;
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use crate::{Error, RunDir, SocketPath};
pub use cores::Cores;
use policy::Policy;
pub use policy::SchedParams;

/// Where the devices of other commands reach the gateway's scheduler.
const SOCKET: &str = "scheduler.sock";

/// It has threads only while it has devices.
#[derive(Clone, Debug)]
pub struct Scheduler(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    review_moved: Condvar,
}

#[derive(Debug)]
struct State {
    policy: Policy,
    links: HashMap<u64, Arc<UnixStream>>,
    last_id: u64,
    /// When the timer next has the policy decide.
    review: Option<Instant>,
    has_timer: bool,
}

impl Scheduler {
    /// `bytes_per_s` is the most that all devices on the CPU may read.
    pub fn new(cores: &Cores, bytes_per_s: Option<u64>) -> Self {
        let state = State {
            policy: Policy::new(
                cores.count,
                cores.no_spare_cpu(),
                bytes_per_s,
                Instant::now(),
            ),
            links: HashMap::new(),
            last_id: 0,
            review: None,
            has_timer: false,
        };
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            review_moved: Condvar::new(),
        }))
    }

    /// A new device's end of its link.
    pub fn enrol(&self, params: SchedParams) -> io::Result<UnixStream> {
        let (ours, mut theirs) = UnixStream::pair()?;
        theirs.write_all(params.as_bytes())?;
        self.0.attend(ours).map(|()| theirs)
    }

    /// The same, with the scheduler of the gateway that is running for `home`.
    pub fn enrol_at(home: &Path, params: SchedParams) -> Result<UnixStream, Error> {
        let mut link = UnixStream::connect(SocketPath::new(&RunDir::root(home)?, SOCKET)?)?;
        link.write_all(params.as_bytes())?;
        Ok(link)
    }

    /// For the home's gateway. It lasts as long as the process.
    pub fn listen(&self, home: &Path) -> Result<(), Error> {
        Self::forget(home);
        let dir = RunDir::root(home)?;
        let listener = UnixListener::bind(SocketPath::new(&dir, SOCKET)?).at("listen in", &dir)?;
        let shared = Arc::clone(&self.0);
        Builder::new()
            .name("scheduler door".into())
            .spawn(move || {
                for link in listener.incoming() {
                    // We are out of descriptors or threads, most likely.
                    if link.and_then(|link| shared.attend(link)).is_err() {
                        std::thread::sleep(Duration::from_millis(100));
                    }
                }
            })?;
        Ok(())
    }

    pub fn forget(home: &Path) {
        drop(RunDir::root(home).map(|dir| files::remove(&dir.join(SOCKET))));
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a thread that listens to one device.
    fn attend(self: &Arc<Self>, link: UnixStream) -> io::Result<()> {
        let (mut state, link) = (self.state(), Arc::new(link));
        if !state.has_timer {
            let shared = Arc::clone(self);
            Builder::new()
                .name("scheduler timer".into())
                .spawn(move || shared.keep_time())?;
            state.has_timer = true;
        }
        state.last_id += 1;
        let (id, shared, its_link) = (state.last_id, Arc::clone(self), Arc::clone(&link));
        Builder::new().name("scheduler".into()).spawn(move || {
            drop(shared.follow(id, &its_link));
            let mut state = shared.state();
            state.links.remove(&id);
            state.policy.leave(id);
            shared.decide(&mut state);
            shared.review_moved.notify_one();
        })?;
        state.links.insert(id, link);
        Ok(())
    }

    /// Returns when the device has gone, or has said something that makes no sense.
    fn follow(&self, id: u64, mut link: &UnixStream) -> io::Result<()> {
        let params = SchedParams::read_from_io(link)?;
        self.state().policy.join(id, params, Instant::now());
        let mut bytes = [0; size_of::<Notice>()];
        loop {
            link.read_exact(&mut bytes)?;
            let notice = Notice::try_read_from_bytes(&bytes).or(Err(io::ErrorKind::InvalidData))?;
            let mut state = self.state();
            state.policy.hear(id, &notice, Instant::now());
            self.decide(&mut state);
        }
    }

    fn decide(&self, state: &mut State) {
        let decision = state.policy.decide(Instant::now());
        for (id, grant) in decision.grants {
            // A device that does not read its grants loses them.
            drop(platform::send_now(&state.links[&id], grant.as_bytes()));
        }
        // A review that comes too early does no harm, and the timer is woken far less often.
        if decision
            .review
            .is_some_and(|new| state.review.is_none_or(|old| new < old))
        {
            state.review = decision.review;
            self.review_moved.notify_one();
        }
    }

    fn keep_time(&self) {
        let mut state = self.state();
        while !state.links.is_empty() {
            if state
                .review
                .take_if(|review| *review <= Instant::now())
                .is_some()
            {
                self.decide(&mut state);
            }
            let wait = state
                .review
                .map_or(Duration::MAX, |review| review - Instant::now());
            let woken = self.review_moved.wait_timeout(state, wait);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.has_timer = false;
    }
}
