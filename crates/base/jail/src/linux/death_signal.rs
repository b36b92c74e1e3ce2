//! Children that end when this process does.
//!
//! The kernel sends a child its parent-death signal when the *thread* that forked it ends. So all
//! children are forked by one thread that never ends.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, PoisonError};
use std::{io, thread};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};

/// Starts a trusted tool, **unconfined**. It gets `SIGTERM` when this process ends, however that
/// happens, which lets it stop its own children.
pub fn spawn_with_death_signal(mut command: Command) -> io::Result<Child> {
    let death_signal = DeathSignal::new(Signal::TERM);
    // SAFETY: only the child can ask for its death signal. `attach` is async-signal-safe.
    unsafe { command.pre_exec(move || death_signal.attach()) };
    spawn(command)
}

/// A parent-death signal, created in the parent and attached in the child.
pub(super) struct DeathSignal {
    parent: Pid,
    signal: Signal,
}

impl DeathSignal {
    pub fn new(signal: Signal) -> Self {
        let parent = getpid();
        Self { parent, signal }
    }

    /// Asks the kernel to send the signal when the parent dies. Async-signal-safe.
    pub fn attach(&self) -> io::Result<()> {
        set_parent_process_death_signal(Some(self.signal))?;
        // No signal comes for a parent that died before we asked.
        if getppid() != Some(self.parent) {
            return Err(Errno::SRCH.into());
        }
        Ok(())
    }
}

type Request = (Command, Sender<io::Result<Child>>);

/// Spawns `command` from the thread that never ends.
pub(super) fn spawn(command: Command) -> io::Result<Child> {
    let gone = || io::Error::other("the thread that starts processes has stopped");
    let (reply, outcome) = mpsc::channel();
    spawner()?.send((command, reply)).map_err(|_| gone())?;
    outcome.recv().map_err(|_| gone())?
}

fn spawner() -> io::Result<Sender<Request>> {
    static SPAWNER: Mutex<Option<Sender<Request>>> = Mutex::new(None);

    let mut spawner = SPAWNER.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(sender) = &*spawner {
        return Ok(sender.clone());
    }
    let (sender, requests) = mpsc::channel::<Request>();
    thread::Builder::new().name("spawner".into()).spawn(|| {
        for (mut command, reply) in requests {
            let outcome = command.spawn();
            // Our copies of the child's descriptors close before the caller goes on.
            drop(command);
            // The caller is blocked on the other end, so this cannot fail.
            drop(reply.send(outcome));
        }
    })?;
    Ok(spawner.insert(sender).clone())
}
