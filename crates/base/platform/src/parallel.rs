//! Work on several threads at once.

use std::io;
use std::thread::{self, ScopedJoinHandle};

/// Gives each item a thread, and returns the results in order.
pub fn on_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> io::Result<Vec<R>> {
    thread::scope(|scope| {
        let work = &work;
        let start = |item| thread::Builder::new().spawn_scoped(scope, move || work(item));
        let threads = items.into_iter().map(start);
        let threads = threads.collect::<io::Result<Vec<_>>>()?;
        Ok(threads.into_iter().map(join).collect())
    })
}

/// Waits for a thread, and passes its panic on.
pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
