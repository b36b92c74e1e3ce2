//! Facts about this machine and its processes. A fact that the system does not give is `None`.

use std::time::Duration;

use home::Settings;
use platform::Thread;
use vmm::drivers::qemu::Board;

/// The CPU's name. For ARM CPUs, which Linux does not name, it is the architecture's.
pub fn cpu_name() -> String {
    platform::cpu_name().unwrap_or_else(|| std::env::consts::ARCH.into())
}

pub fn kernel() -> String {
    let name = rustix::system::uname();
    [name.sysname(), name.release(), name.machine()]
        .map(|part| part.to_string_lossy())
        .join(" ")
}

pub fn qemu(settings: &Settings) -> Option<String> {
    let qemu = Board::of(settings.arch()).qemu;
    let lines = qemu.lines(|qemu| qemu.arg("--version")).ok()?;
    let version = lines.first()?.trim_start_matches("QEMU emulator version ");
    Some(version.into())
}

/// The proportional set size: a page that several of the processes map counts once.
pub fn resident(pids: &[u32]) -> Option<u64> {
    pids.iter()
        .map(|&pid| platform::proportional_memory(pid))
        .sum::<Option<u64>>()
        .filter(|&sum| sum > 0)
}

/// The threads that carry tokens from a VM to its client.
#[derive(Clone, Debug)]
pub struct GatewayThreads(Vec<Thread>);

impl GatewayThreads {
    /// Finds the threads. It must be called on the gateway's runtime, once the VMs are up.
    pub fn find() -> Self {
        let mut threads = Thread::named("http link");
        threads.push(Thread::current());
        Self(threads)
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        let times = self.0.iter().filter_map(Thread::cpu_time);
        times.reduce(Duration::saturating_add)
    }
}
