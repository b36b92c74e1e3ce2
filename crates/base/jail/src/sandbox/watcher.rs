//! Children that end when this process does, on a system that has no parent-death signal.
//!
//! Each child leads its own session, which it cannot leave. The session has one other process, the
//! watcher: an unconfined shell that reads a pipe from us. When the child ends we send it a line.
//! If the pipe closes first, we have died, and the watcher signals its own process group. It names
//! no process id, so it cannot hit an unrelated process that has reused one.

use std::ffi::CStr;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;
use std::{ptr, thread};

use rustix::fs::{Mode, OFlags};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_current_process_group, setsid, waitid,
    waitpid,
};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

/// Returns a number above all of this process's descriptors. It must be async-signal-safe.
pub type CountFds = fn() -> RawFd;

#[derive(Clone, Copy)]
pub enum StopSignal {
    Kill,
    Terminate,
}

impl StopSignal {
    fn script(self) -> &'static CStr {
        match self {
            Self::Kill => c"read -r line || kill -s KILL 0",
            Self::Terminate => c"read -r line || kill -s TERM 0",
        }
    }
}

/// A handle on a watcher: our end of its pipe.
pub struct Watcher(PipeWriter);

impl Watcher {
    /// Gives `command` a watcher, and keeps all descriptors but the standard streams from it.
    pub fn new(command: &mut Command, stop: StopSignal, count: CountFds) -> io::Result<Self> {
        let (theirs, ours) = io::pipe()?;
        let attach = move || {
            setsid()?;
            set_close_on_exec(count());
            start_watcher(&theirs, stop)
        };
        // SAFETY: only the child can put a process in its session. `attach` makes system calls and
        // nothing else: it neither allocates nor locks.
        unsafe { command.pre_exec(attach) };
        Ok(Self(ours))
    }

    /// Spawns `command`, which must be the command that [`Self::new`] was given.
    pub fn spawn(self, mut command: Command) -> io::Result<Child> {
        let mut child = command.spawn()?;
        let (pid, mut pipe) = (Pid::from_child(&child), self.0);
        let dismiss = move || {
            await_end(pid);
            // If the write fails, the watcher has gone already.
            drop(pipe.write_all(b"\n"));
        };
        if let Err(error) = thread::Builder::new().name("tether".into()).spawn(dismiss) {
            drop(child.kill().and_then(|()| child.wait()));
            return Err(error);
        }
        Ok(child)
    }
}

/// Waits for the child to end without reaping it. Its owner may also have reaped it already.
fn await_end(child: Pid) {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    // macOS also reports a child that has only been stopped.
    while retry_on_intr(|| waitid(WaitId::Pid(child), options))
        .is_ok_and(|status| status.is_none_or(|it| !(it.exited() || it.killed() || it.dumped())))
    {
        thread::sleep(Duration::from_millis(100));
    }
}

/// Marks descriptors close-on-exec. macOS cannot do so atomically for a new pipe or socket.
///
/// They are marked, not closed: a failure is reported through one of them.
fn set_close_on_exec(count: RawFd) {
    for fd in libc::STDERR_FILENO + 1..count {
        // SAFETY: the safe wrappers need a descriptor known to be open. `F_SETFD` touches no
        // memory, and fails harmlessly on one that is not.
        unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

/// Starts the watcher with a double fork, so that the program does not find an unknown child.
fn start_watcher(pipe: &PipeReader, stop: StopSignal) -> io::Result<()> {
    let Some(intermediate) = fork()? else {
        let errno = match fork() {
            Ok(Some(_)) => 0,
            Ok(None) => become_watcher(pipe, stop),
            Err(error) => error.raw_os_error().unwrap_or(libc::EAGAIN),
        };
        // SAFETY: always sound. `exit` would run the parent's handlers.
        unsafe { libc::_exit(errno) }
    };
    let ended = retry_on_intr(|| waitpid(Some(intermediate), WaitOptions::empty()))?;
    match ended.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EINTR))),
    }
}

/// Forks, and returns the child's id, or `None` in the child.
fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: there is no safe fork. This process has just been forked, and so has one thread.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Execs the watcher: a shell and not a copy of us, so that `killall nearmetal` spares it.
fn become_watcher(pipe: &PipeReader, stop: StopSignal) -> ! {
    // We treat EOF on the child's output as its exit, so the watcher must not hold that output.
    let redirect = || {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        let null = rustix::fs::open(c"/dev/null", flags, Mode::empty())?;
        dup2_stdin(pipe)?;
        dup2_stdout(&null)?;
        dup2_stderr(&null)
    };
    if redirect().is_ok() {
        let [shell, flag, script] = [c"/bin/sh", c"-c", stop.script()].map(CStr::as_ptr);
        let (args, env) = ([shell, flag, script, ptr::null()], [ptr::null()]);
        // SAFETY: no async-signal-safe wrapper exists. The strings are static, and both arrays
        // end in a null pointer.
        unsafe { libc::execve(shell, args.as_ptr(), env.as_ptr()) };
    }
    // No child may run unwatched.
    let _ = kill_current_process_group(Signal::KILL);
    // SAFETY: always sound.
    unsafe { libc::_exit(1) }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::os::unix::process::ExitStatusExt;
    use std::process::Stdio;
    use std::time::Instant;

    use rustix::process::{getsid, kill_process, test_kill_process_group};

    use super::*;

    fn shell(script: &str, stop: StopSignal) -> (Watcher, Command) {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]).stdout(Stdio::piped());
        (Watcher::new(&mut command, stop, || 1024).unwrap(), command)
    }

    /// Whether a process of the group holds the other end of `pipe`.
    fn is_watched(pipe: &PipeWriter) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut fds = [PollFd::new(pipe, PollFlags::OUT)];
        poll(&mut fds, Some(&Timespec::default())).unwrap();
        !fds[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
    }

    #[test]
    fn a_child_is_signalled_when_our_end_closes_as_it_does_when_we_are_killed() {
        for (stop, signal) in [
            (StopSignal::Kill, libc::SIGKILL),
            (StopSignal::Terminate, libc::SIGTERM),
        ] {
            let (watcher, mut command) = shell("exec sleep 60", stop);
            let mut child = command.spawn().unwrap();
            let pid = Pid::from_child(&child);
            assert_eq!(getsid(Some(pid)), Ok(pid));
            thread::sleep(Duration::from_millis(100));
            assert!(child.try_wait().unwrap().is_none());
            drop(watcher);
            assert_eq!(child.wait().unwrap().signal(), Some(signal));
        }
    }

    #[test]
    fn the_watcher_holds_no_output_open() {
        let (watcher, mut command) = shell("echo done", StopSignal::Kill);
        assert_eq!(command.output().unwrap().stdout, b"done\n");
        drop(command);
        assert!(is_watched(&watcher.0));
    }

    #[test]
    fn the_watcher_leaves_with_the_child_and_spares_what_a_tool_has_left_running() {
        let (watcher, command) = shell("sleep 60 & echo $!; exit 7", StopSignal::Kill);
        let pipe = watcher.0.try_clone().unwrap();
        let mut child = watcher.spawn(command).unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let left = Pid::from_raw(lines.next().unwrap().unwrap().parse().unwrap()).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(7));
        let start = Instant::now();
        while is_watched(&pipe) {
            assert!(start.elapsed().as_secs() < 20, "the watcher has stayed");
            thread::sleep(Duration::from_millis(10));
        }
        test_kill_process_group(Pid::from_child(&child)).unwrap();
        kill_process(left, Signal::KILL).unwrap();
    }
}
