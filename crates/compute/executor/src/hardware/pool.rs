//! The threads that the CPU's kernels run on. They sleep between passes, so that guests have the cores.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};

use kernels::Threads;

type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

#[derive(Debug)]
pub struct Pool {
    helpers: Vec<Sender<&'static Job<'static>>>,
    /// How many threads the next run has, the caller's included.
    count: usize,
}

struct Job<'a> {
    work: Work<'a>,
    count: usize,
    unfinished: AtomicUsize,
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let start = |index: usize| {
            let (sender, jobs) = mpsc::channel::<&Job>();
            let help = move || {
                for job in jobs {
                    platform::pin_thread(index, job.count);
                    (job.work)(index, job.count);
                    job.unfinished.fetch_sub(1, Ordering::Release);
                }
            };
            std::thread::Builder::new()
                .name("kernels".into())
                .spawn(help)
                .map(|_| sender)
        };
        Ok(Self {
            helpers: (1..threads).map(start).collect::<Result<_, _>>()?,
            count: 1,
        })
    }

    pub fn limit(&mut self, threads: usize) {
        self.count = threads.clamp(1, self.helpers.len() + 1);
    }
}

impl Threads for Pool {
    fn run(&self, work: Work<'_>) {
        let job = Job {
            work,
            count: self.count,
            unfinished: (self.count - 1).into(),
        };
        // SAFETY: only lifetimes change. A helper is done with the job once it has counted itself off, which
        // is awaited below. A panic in a kernel aborts.
        let lent = unsafe { std::mem::transmute::<&Job<'_>, &'static Job<'static>>(&job) };
        for helper in &self.helpers[..self.count - 1] {
            helper
                .send(lent)
                .expect("a helper lasts as long as its pool");
        }
        platform::pin_thread(0, self.count);
        work(0, self.count);
        while job.unfinished.load(Ordering::Acquire) > 0 {
            std::thread::yield_now();
        }
        // The leader has other work, for which any CPU will do. The helpers stay, so that each wakes on its own.
        platform::pin_thread(0, 1);
    }
}
