//! The host processes of one VM. They live and die together.

use std::io::PipeWriter;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::stop_signal::{MAX_STOPPED, StopWatch};
use crate::{Error, Log};

/// When one process ends, how long the others get to end by themselves and say why.
const GRACE: Duration = Duration::from_millis(200);
/// How often a process that is run to its end is looked at.
const POLL: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Member {
    role: &'static str,
    child: Child,
    /// Whether its output has closed. A jailed process has no children, so nothing else holds that open.
    ended: bool,
    stop_watch: StopWatch,
}

#[derive(Debug, Default)]
struct Members {
    list: Vec<Member>,
    /// Why the group was stopped, after which it takes no more members.
    stopped: Option<Stop>,
}

#[derive(Clone, Debug)]
pub enum Stop {
    Asked,
    Fault(String),
}

#[derive(Debug, Default)]
pub struct ProcessGroup {
    members: Mutex<Members>,
    changed: Condvar,
    /// The CPUs that the processes may run on. Empty for all.
    pub cpus: OnceLock<Vec<usize>>,
    pub log: Log,
}

impl ProcessGroup {
    pub fn new(log: Log) -> Arc<Self> {
        Arc::new(Self {
            log,
            ..Self::default()
        })
    }

    /// Starts a process, whose output goes to the log under `role`.
    pub fn spawn(
        self: &Arc<Self>,
        role: &'static str,
        command: jail::Command,
    ) -> Result<(), Error> {
        self.spawn_on(self.cpus.get().map_or(&[], Vec::as_slice), role, command)
    }

    /// Starts a process on other CPUs than the group's.
    pub fn spawn_on(
        self: &Arc<Self>,
        cpus: &[usize],
        role: &'static str,
        mut command: jail::Command,
    ) -> Result<(), Error> {
        command.cpus(cpus);
        self.add(role, |writer| {
            command.stdout(writer.try_clone()?).stderr(writer);
            Ok(command.spawn()?)
        })
    }

    /// Starts a program of the user's, which is not jailed.
    pub fn spawn_trusted(
        self: &Arc<Self>,
        role: &'static str,
        mut command: Command,
    ) -> Result<(), Error> {
        self.add(role, |writer| {
            command.stdout(writer.try_clone()?).stderr(writer);
            Ok(jail::spawn_with_death_signal(command)?)
        })
    }

    fn add(
        self: &Arc<Self>,
        role: &'static str,
        spawn: impl FnOnce(PipeWriter) -> Result<Child, Error>,
    ) -> Result<(), Error> {
        let (output, writer) = std::io::pipe()?;
        let mut members = self.members.lock();
        members.check()?;
        let child = spawn(writer)?;
        let (group, pid) = (Arc::clone(self), child.id());
        members.list.push(Member {
            role,
            child,
            ended: false,
            stop_watch: StopWatch::default(),
        });
        std::thread::Builder::new()
            .name(format!("{role} log"))
            .spawn(move || {
                group.log.drain(role, output);
                for member in &mut group.members.lock().list {
                    member.ended |= member.child.id() == pid;
                }
                group.changed.notify_all();
            })?;
        Ok(())
    }

    /// Runs one process to its end, in a group that has no other.
    pub fn run(self: &Arc<Self>, role: &'static str, command: jail::Command) -> Result<(), Error> {
        self.run_within(Duration::MAX, role, command)
    }

    /// As [`run`](Self::run), but kills the process at the `deadline`.
    pub fn run_within(
        self: &Arc<Self>,
        deadline: Duration,
        role: &'static str,
        command: jail::Command,
    ) -> Result<(), Error> {
        self.spawn(role, command)?;
        let (mut members, start) = (self.members.lock(), Instant::now());
        while members.are_running() {
            if start.elapsed() > deadline {
                members.kill();
                let what = "it did not finish";
                return Err(Error::Deadline { what, deadline });
            }
            self.watch(&mut members, POLL);
        }
        members.check()?;
        let status = members.list.remove(0).child.wait()?;
        match status.code() {
            Some(0) => Ok(()),
            Some(1) => Err(Error::Ended(self.log.exit_reason(role))),
            _ => Err(self.ended(role, status)),
        }
    }

    pub fn pids(&self) -> Vec<u32> {
        let members = self.members.lock();
        members.list.iter().map(|it| it.child.id()).collect()
    }

    /// Waits for `time`, unless the group ends first: then it kills what is left, and says why.
    pub fn wait(&self, time: Duration) -> Result<(), Error> {
        let mut members = self.members.lock();
        self.watch(&mut members, time);
        if members.are_running() {
            return Ok(());
        }
        let is_ending = |members: &mut Members| members.list.iter().any(|member| !member.ended);
        self.changed.wait_while_for(&mut members, is_ending, GRACE);
        members.check()?;
        // A device that ends well has only lost its guest, so a failure is the better explanation.
        let ended = members.kill().into_iter();
        let (role, status) = ended
            .rev()
            .min_by_key(|(_, status)| status.success())
            .ok_or(Error::Stopped)?;
        Err(self.ended(role, status))
    }

    /// Waits for `time`, or until the group ends. A member that a signal keeps stopped ends it.
    fn watch(&self, members: &mut MutexGuard<'_, Members>, time: Duration) {
        (self.changed).wait_while_for(members, |members| members.are_running(), time);
        let now = Instant::now();
        let overdue = |it: &mut Member| it.stop_watch.is_overdue(&it.child, now).then_some(it.role);
        if let Some(role) = members.list.iter_mut().find_map(overdue) {
            let seconds = MAX_STOPPED.as_secs();
            let cause =
                format!("the {role} was stopped by a signal, and not continued within {seconds} s");
            members.stopped.get_or_insert(Stop::Fault(cause));
            members.kill();
            self.changed.notify_all();
        }
    }

    /// Fails if the group has been stopped.
    pub fn check(&self) -> Result<(), Error> {
        self.members.lock().check()
    }

    fn ended(&self, role: &str, status: ExitStatus) -> Error {
        let mut text = format!("the {role} ended");
        if !status.success() {
            text += &format!(" ({status})");
        }
        match self.log.exit_reason(role).as_str() {
            "" => Error::Ended(text),
            reason => Error::Ended(format!("{text}: {reason}")),
        }
    }

    /// Hands the members over, so that their end is no longer the group's.
    pub fn release(&self) -> Vec<(&'static str, Child)> {
        let members = std::mem::take(&mut self.members.lock().list).into_iter();
        members.map(|member| (member.role, member.child)).collect()
    }

    /// Kills the members, so that others can be tried.
    pub fn clear(&self) {
        self.members.lock().kill();
    }

    /// Stops the group because of a fault.
    pub fn fail(&self, cause: String) {
        self.stop(Stop::Fault(cause));
    }

    /// Kills the members for good. When this returns they are gone.
    pub fn stop(&self, why: Stop) {
        let mut members = self.members.lock();
        members.stopped.get_or_insert(why);
        members.kill();
        self.changed.notify_all();
    }
}

impl Members {
    fn are_running(&self) -> bool {
        self.stopped.is_none() && !self.list.iter().any(|member| member.ended)
    }

    fn check(&self) -> Result<(), Error> {
        match &self.stopped {
            None => Ok(()),
            Some(Stop::Asked) => Err(Error::Stopped),
            Some(Stop::Fault(cause)) => Err(Error::Ended(cause.clone())),
        }
    }

    /// Kills the members, and returns the members that had ended by themselves. A child's id is ours
    /// until we have waited for it, so the signal cannot reach a stranger.
    fn kill(&mut self) -> Vec<(&'static str, ExitStatus)> {
        self.list
            .iter_mut()
            .for_each(|member| drop(member.child.kill()));
        let reap = |mut member: Member| {
            let status = member.child.wait().ok()?;
            member.ended.then_some((member.role, status))
        };
        self.list.drain(..).filter_map(reap).collect()
    }
}
