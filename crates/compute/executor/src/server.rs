//! The executor's one loop: it does each VM's commands in turn, and runs the passes that the batcher chooses.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use control::turn::Turns;
use control::{ExecutorConfig, Member, Meter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weights::Weights;

use crate::batcher::{Batcher, Decision};
use crate::vm::{Progress, Shared, Vm};
use crate::{Error, hardware};

/// How long an executor that polls watches the mailboxes after its last work, before it sleeps.
const POLL_TIME: Duration = Duration::from_millis(20);
/// How often a busy executor looks for VMs that have come or gone.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);
/// The cores that a VM keeps busy if it polls: its guest, its device, and the path of its tokens to the client.
const CORES_PER_VM: usize = 3;

#[derive(Debug)]
pub struct Server {
    // Dropped first, as their buffers are the hardware's.
    vms: BTreeMap<u64, Vm>,
    shared: Shared,
    last_id: u64,
    batcher: Batcher,
    turns: Turns,
    /// Whether there is a core to spare for watching the mailboxes.
    polls: bool,
    /// The most VMs that can poll at once. More would take cores from guests that have work to do.
    pollers: usize,
    /// It counts passes as its requests, and steps as its graphs.
    meter: Meter,
    meter_file: Option<File>,
}

impl Server {
    pub fn new(config: &ExecutorConfig) -> Result<Self, Error> {
        let files: Vec<_> = config
            .files
            .iter()
            .map(Weights::open)
            .collect::<Result<_, _>>()?;
        let sizes = files
            .iter()
            .map(|it| it.region.bytes().len() as u64)
            .collect();
        let (hardware, is_gpu) = (hardware::open(config, files)?, config.gpu.is_some());
        Ok(Self {
            vms: BTreeMap::new(),
            last_id: 0,
            batcher: Batcher::new(
                hardware.pass_size(),
                config.no_spare_cpu && !is_gpu,
                Instant::now(),
            ),
            shared: Shared {
                hardware,
                files: sizes,
                plans: Vec::new(),
            },
            turns: Turns::default(),
            polls: is_gpu && config.threads >= 4,
            pollers: ((config.threads as usize).saturating_sub(1) / CORES_PER_VM).max(1),
            meter: Meter::default(),
            meter_file: None,
        })
    }

    /// Connects a scheduler and a meter. From now on passes run only in the turns that are granted.
    pub fn report_to(&mut self, scheduler: UnixStream, meter: File) -> Result<(), Error> {
        self.turns = Turns::new(scheduler, Some(meter.try_clone()?), None);
        self.meter_file = Some(meter);
        Ok(())
    }

    /// Serves the VMs that arrive on `members`, until that is closed or the hardware fails.
    pub fn serve(&mut self, members: &UnixStream) -> Result<(), Error> {
        // A VM may notice the end before the host does, so each is told the cause.
        self.work(members).inspect_err(|error| {
            let vms = std::mem::take(&mut self.vms);
            vms.into_values().for_each(|vm| vm.refuse(error));
        })
    }

    fn work(&mut self, members: &UnixStream) -> Result<(), Error> {
        let (mut worked, mut looked) = (Instant::now(), Instant::now());
        loop {
            let mut has_worked = self.do_commands()?;
            let mut sleep = Some(Duration::ZERO);
            match self.batcher.decide(Instant::now()) {
                Decision::Run(pass) => has_worked = self.run(&pass).map(|()| true)?,
                Decision::Wait(_) if has_worked => {}
                Decision::Wait(_) if self.polls && worked.elapsed() < POLL_TIME => {
                    std::hint::spin_loop()
                }
                Decision::Wait(until) => {
                    sleep = until.map(|it| it.saturating_duration_since(Instant::now()))
                }
            }
            if has_worked {
                worked = Instant::now();
            }
            if sleep != Some(Duration::ZERO) || looked.elapsed() > LOOK_INTERVAL {
                if !self.look(members, sleep)? {
                    return Ok(());
                }
                looked = Instant::now();
            }
        }
    }

    /// Gives a slice of time to each VM that has commands. Returns whether any had.
    fn do_commands(&mut self) -> Result<bool, Error> {
        let busy = self.vms.iter().filter(|(_, vm)| vm.has_commands());
        let ids = Vec::from_iter(busy.map(|(&id, _)| id));
        ids.iter().try_for_each(|&id| self.advance(id))?;
        Ok(!ids.is_empty())
    }

    fn advance(&mut self, id: u64) -> Result<(), Error> {
        let vm = self.vms.get_mut(&id).expect("it has joined");
        let (progress, time) = match vm.advance(&mut self.shared) {
            Ok(done) => done,
            Err(error) => return self.refuse(&[id], error),
        };
        vm.link.set_delayed(vm.has_step());
        self.meter.busy_ns += nanoseconds(time);
        match progress {
            Progress::Unfinished => {}
            Progress::Step(work) => self.batcher.submit(id, work, Instant::now()),
            Progress::Answered => self.batcher.answered(id, Instant::now()),
        }
        Ok(())
    }

    fn run(&mut self, pass: &[(u64, usize)]) -> Result<(), Error> {
        self.meter.requests += 1;
        self.publish()?;
        let (start, waited) = (Instant::now(), self.turns.waited());
        let ids = Vec::from_iter(pass.iter().map(|it| it.0));
        let mut work = self.vms[&ids[0]].new_pass();
        for &(id, count) in pass {
            self.vms[&id].add_to(&mut work, count);
        }
        let is_crowded = self.batcher.decoding(start) > self.pollers;
        for (id, vm) in &self.vms {
            vm.link.set_crowded(is_crowded);
            vm.link.set_delayed(!ids.contains(id));
            if vm.has_request() {
                work.demand += vm.demand;
            }
        }
        // SAFETY: each step was checked for this model and its VM's own buffer, which stays while it does.
        let outcome = unsafe { self.shared.hardware.run(&work, &mut self.turns) };
        self.meter.replies += 1;
        if let Err(error) = outcome {
            return self.refuse(&ids, error);
        }

        let (end, waited) = (Instant::now(), self.turns.waited() - waited);
        self.batcher.ran(pass, start + waited, end);
        let time = (end - start).saturating_sub(waited);
        let tokens: usize = pass.iter().map(|it| it.1).sum();
        for &(id, count) in pass {
            let vm = self.vms.get_mut(&id).expect("it was in the pass");
            self.meter.busy_ns += nanoseconds(vm.complete(count, tokens, time).time);
            self.meter.graphs_run += u64::from(vm.has_commands());
        }
        for vm in self.vms.values() {
            vm.link.set_delayed(vm.has_step());
        }
        self.do_commands()?;
        if !self.turns.is_standing() {
            self.turns.release();
        }
        self.publish()
    }

    /// Ends these VMs because of `error`, or fails with it if no VM can go on.
    fn refuse(&mut self, ids: &[u64], error: Error) -> Result<(), Error> {
        if error.is_fatal() {
            return Err(error);
        }
        for &id in ids {
            self.remove(id).refuse(&error);
        }
        Ok(())
    }

    fn remove(&mut self, id: u64) -> Vm {
        self.batcher.leave(id);
        self.vms.remove(&id).expect("it has joined")
    }

    /// Waits for a ring for up to `sleep`, and notes the VMs that have come or gone. False if the host has gone.
    fn look(&mut self, members: &UnixStream, mut sleep: Option<Duration>) -> Result<bool, Error> {
        if sleep != Some(Duration::ZERO) {
            self.turns.release();
            self.publish()?;
            self.vms.values().for_each(|vm| vm.link.set_awake(false));
            if self.vms.values().any(Vm::has_commands) {
                sleep = Some(Duration::ZERO);
            }
        }
        let mut fds = Vec::from_iter(
            self.vms
                .values()
                .map(|it| PollFd::new(&it.link, PollFlags::IN)),
        );
        fds.push(PollFd::new(members, PollFlags::IN));
        let timeout = sleep.and_then(|it| Timespec::try_from(it).ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))
            .map_err(std::io::Error::from)?;
        let events = Vec::from_iter(fds.iter().map(PollFd::revents));

        let mut gone = Vec::new();
        for ((&id, vm), events) in self.vms.iter_mut().zip(&events) {
            vm.link.set_awake(true);
            gone.extend((!events.is_empty() && !vm.link.answer_doorbell()).then_some(id));
        }
        gone.into_iter().for_each(|id| drop(self.remove(id)));
        let host = *events.last().expect("the host's socket is last");
        if !host.is_empty() {
            std::iter::from_fn(|| Member::receive(members)).for_each(|it| self.add(it));
        }
        Ok(!host.contains(PollFlags::HUP))
    }

    /// Takes a VM in. If its mailbox cannot be mapped, its device finds its link closed.
    fn add(&mut self, member: Member) {
        let terms = member.terms;
        if let Ok(vm) = Vm::new(member, &*self.shared.hardware) {
            self.last_id += 1;
            self.batcher.join(self.last_id, &terms, Instant::now());
            self.vms.insert(self.last_id, vm);
        }
    }

    fn publish(&self) -> Result<(), Error> {
        Ok(self
            .meter_file
            .iter()
            .try_for_each(|it| self.meter.publish(it))?)
    }
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
