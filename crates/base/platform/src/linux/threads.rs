//! The threads of this process.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Thread(PathBuf);

impl Thread {
    pub fn current() -> Self {
        let id = rustix::thread::gettid().as_raw_nonzero();
        Self(format!("/proc/self/task/{id}").into())
    }

    /// The threads that have this name, of at most 15 bytes.
    pub fn named(name: &str) -> Vec<Self> {
        let all = fs::read_dir("/proc/self/task").into_iter().flatten();
        let all = all.flatten().map(|entry| Self(entry.path()));
        all.filter(|thread| thread.read("comm") == Some(format!("{name}\n")))
            .collect()
    }

    /// The thread's CPU time. `None` once the thread has ended.
    pub fn cpu_time(&self) -> Option<Duration> {
        let nanos = self.read("schedstat")?.split(' ').next()?.parse().ok()?;
        Some(Duration::from_nanos(nanos))
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.0.join(file)).ok()
    }
}
