//! Shares out each loop of a kernel among borrowed threads.
//!
//! One thread leads: it runs the steps, and posts their loops. The others help. Each thread has a
//! partition of the items, so that it reads memory in one sweep. It then steals from the others, so
//! a thread that loses its core holds up only the run that it has claimed.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// How long a thread spins before it sleeps. The gaps between loops are far shorter.
const SPIN: Duration = Duration::from_micros(200);

/// A thread pool. A pool of our own would compete for cores with ggml's, so we borrow ggml's.
pub trait Threads {
    /// Calls `work(index, count)` once on each of `count` threads, and waits for them all.
    fn run(&self, work: &(dyn Fn(usize, usize) + Sync));
}

/// A work-stealing team of threads. `T` is each thread's scratch space.
pub struct Team<T: 'static> {
    /// The current loop. Valid while `unfinished` is above 0.
    job: AtomicPtr<Job<'static, T>>,
    parts: Vec<Partition>,
    unfinished: AtomicUsize,
    grain: AtomicUsize,
    is_done: AtomicBool,
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    condvar: Condvar,
}

/// One thread's share of a loop, aligned so that no two partitions share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Partition {
    /// The number of items that are left, at the partition's end.
    unclaimed: AtomicUsize,
}

struct Job<'a, T> {
    count: usize,
    work: &'a (dyn Fn(Range<usize>, &mut T) + Sync),
}

pub struct Leader<'a, T: 'static> {
    team: &'a Team<T>,
    scratch: MutexGuard<'a, T>,
    threads: usize,
}

impl<T: Send + 'static> Team<T> {
    /// Runs `lead` on the first thread, while the rest help. A panic aborts the process, as others
    /// may be using the panicking thread's stack.
    pub fn lead<R: Send>(
        threads: &dyn Threads,
        scratch: &[Mutex<T>],
        lead: impl FnOnce(Leader<'_, T>) -> R + Send,
    ) -> R {
        let team = Self {
            job: AtomicPtr::default(),
            parts: scratch.iter().map(|_| Partition::default()).collect(),
            unfinished: 0.into(),
            grain: 1.into(),
            is_done: false.into(),
            sleepers: 0.into(),
            mutex: Mutex::default(),
            condvar: Condvar::new(),
        };
        let (lead, outcome) = (Mutex::new(Some(lead)), Mutex::new(None));
        threads.run(&|index, count| {
            let threads = count.min(scratch.len());
            match scratch.get(index).map(lock) {
                Some(scratch) if index == 0 => {
                    let leader = Leader {
                        team: &team,
                        scratch,
                        threads,
                    };
                    *lock(&outcome) = lock(&lead).take().map(|lead| or_abort(|| lead(leader)));
                    team.is_done.store(true, SeqCst);
                    team.wake();
                }
                Some(mut scratch) => or_abort(|| team.help(index, threads, &mut scratch)),
                None => {}
            }
        });
        lock(&outcome).take().expect("a pool has a first thread")
    }

    fn help(&self, index: usize, threads: usize, scratch: &mut T) {
        let unclaimed = &self.parts[index].unclaimed;
        while !self.is_done.load(SeqCst) {
            self.work(index, threads, scratch);
            self.wait(|| unclaimed.load(SeqCst) > 0 || self.is_done.load(SeqCst));
        }
    }

    /// Claims ever smaller runs of items, so that all threads finish at about the same time.
    fn work(&self, index: usize, threads: usize, scratch: &mut T) {
        let (grain, mut finished) = (self.grain.load(Relaxed), 0);
        let share = |left: usize| (left / 2).max(grain).min(left);
        let claim = |left| (left > 0).then(|| left - share(left));
        for part in (index..threads).chain(0..index) {
            let unclaimed = &self.parts[part].unclaimed;
            while let Ok(left) = unclaimed.fetch_update(Acquire, Relaxed, claim) {
                // SAFETY: the job was posted before its items were, and the leader keeps it until
                // they have all been counted as finished, which ours have not.
                let job = unsafe { &*self.job.load(Relaxed) };
                let start = items(job.count, part, threads).end - left;
                (job.work)(start..start + share(left), scratch);
                finished += share(left);
            }
        }
        if finished > 0 && self.unfinished.fetch_sub(finished, SeqCst) == finished {
            self.wake();
        }
    }

    /// Spins and then sleeps until `is_ready`. Whoever makes it true must call [`Self::wake`].
    fn wait(&self, is_ready: impl Fn() -> bool) {
        let mut start = None;
        loop {
            for _ in 0..64 {
                if is_ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
                break;
            }
        }
        let guard = lock(&self.mutex);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.condvar.wait_while(guard, |()| !is_ready()));
        self.sleepers.fetch_sub(1, Release);
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.mutex));
            self.condvar.notify_all();
        }
    }
}

impl<T: Send> Leader<'_, T> {
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `work` with disjoint runs that cover `0..count`, and waits for them all. `grain` is the
    /// fewest items that are worth handing to another thread.
    pub fn for_each(
        &mut self,
        count: usize,
        grain: usize,
        work: impl Fn(Range<usize>, &mut T) + Sync,
    ) {
        let (team, grain) = (self.team, grain.max(1));
        if count <= grain || self.threads == 1 {
            return work(0..count, &mut self.scratch);
        }
        let mut job = Job { count, work: &work };
        team.job.store((&raw mut job).cast(), Relaxed);
        team.grain.store(grain, Relaxed);
        team.unfinished.store(count, Relaxed);
        for (index, part) in team.parts[..self.threads].iter().enumerate() {
            let items = items(count, index, self.threads);
            part.unclaimed.store(items.len(), Release);
        }
        // Either a helper sees its items, or we see that it sleeps.
        fence(SeqCst);
        team.wake();
        team.work(0, self.threads, &mut self.scratch);
        team.wait(|| team.unfinished.load(SeqCst) == 0);
    }
}

/// The range of `count` items that is in partition `part`.
fn items(count: usize, part: usize, threads: usize) -> Range<usize> {
    (count * part).div_ceil(threads)..(count * (part + 1)).div_ceil(threads)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts")
}

fn or_abort<R>(work: impl FnOnce() -> R) -> R {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| std::process::abort())
}
