//! The threads of this process.

use std::mem::MaybeUninit;
use std::time::Duration;

/// From `<sys/proc_info.h>`: the flavours of `proc_pidinfo` that go by a thread's unique id.
const THREAD_INFO: libc::c_int = 15;
const LIST_THREADS: libc::c_int = 28;

const MAX_THREADS: usize = 8192;

#[derive(Clone, Debug)]
pub struct Thread(u64);

impl Thread {
    pub fn current() -> Self {
        let mut id = 0;
        // SAFETY: the thread is alive, and only `id` is written.
        unsafe { libc::pthread_threadid_np(libc::pthread_self(), &raw mut id) };
        Self(id)
    }

    pub fn named(name: &str) -> Vec<Self> {
        let is_it = |info: libc::proc_threadinfo| {
            let found = info.pth_name.iter().map(|byte| byte.cast_unsigned());
            found.take_while(|&byte| byte != 0).eq(name.bytes())
        };
        // SAFETY: the type is all integers.
        let ids = unsafe { pid_info::<[u64; MAX_THREADS]>(LIST_THREADS, 0) };
        let ids = ids.iter().flatten().take_while(|&&id| id != 0);
        ids.map(|&id| Self(id))
            .filter(|thread| thread.info().is_some_and(is_it))
            .collect()
    }

    /// The thread's CPU time. `None` once the thread has ended.
    pub fn cpu_time(&self) -> Option<Duration> {
        let info = self.info()?;
        Some(Duration::from_nanos(
            info.pth_user_time + info.pth_system_time,
        ))
    }

    fn info(&self) -> Option<libc::proc_threadinfo> {
        // SAFETY: the type is all integers.
        unsafe { pid_info(THREAD_INFO, self.0) }
    }
}

/// The result of `proc_pidinfo` for this process, padded with zeros.
///
/// # Safety
/// Any bytes must be a valid `T`.
unsafe fn pid_info<T>(flavour: libc::c_int, argument: u64) -> Option<T> {
    let mut answer = MaybeUninit::<T>::zeroed();
    let (out, capacity) = (answer.as_mut_ptr().cast(), size_of::<T>().try_into().ok()?);
    // SAFETY: at most `capacity` bytes are written, and the caller promises the rest.
    unsafe {
        let written = libc::proc_pidinfo(libc::getpid(), flavour, argument, out, capacity);
        (written > 0).then(|| answer.assume_init())
    }
}
