//! When and where the server's threads run in a VM.

use std::sync::Once;

use rustix::thread::{CpuSet, sched_setaffinity};
use wire::boot::LINK_FD;

/// Keeps a thread that is woken from preempting its waker. So the thread that decodes submits the
/// next token before another thread sends the last. Threads that start later inherit this.
pub fn run_until_blocked() {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the call only reads the parameter. If the kernel refuses, we are merely slower.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_RR, &raw const lowest) };
}

/// Moves the thread that computes the first graph, and so decodes, to the second vCPU if there is one.
/// The threads that serve HTTP have started by then, and stay on the first.
pub fn isolate_decoder() {
    static MOVE: Once = Once::new();
    MOVE.call_once(|| {
        if std::env::var_os(LINK_FD).is_some() {
            let mut second = CpuSet::new();
            second.set(1);
            // With one vCPU this fails.
            let _ = sched_setaffinity(None, &second);
        }
    });
}
