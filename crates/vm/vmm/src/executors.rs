//! The executors of this process's VMs. One starts with its first VM, and ends with its last.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use control::{
    Attachment, CudaDriver, ExecutorConfig, ExecutorJob, Link, Member, Meter, Sharing, Terms,
};
use files::At;
use parking_lot::Mutex;
use scheduler::{Cores, Scheduler};
use serde::{Deserialize, Serialize};

use crate::gpu::Gpu;
use crate::process::{ProcessGroup, Stop};
use crate::{Error, Log, worker};

const ROLE: &str = "executor";
const TICK: Duration = Duration::from_millis(500);

/// The executors that VMs may join.
static SHARED: Mutex<Vec<(Key, Weak<Executor>)>> = Mutex::new(Vec::new());

/// What VMs must have in common to share an executor.
#[derive(Debug, PartialEq, Eq)]
struct Key {
    /// The device, inode and checksum of each file. A path may come to name another file.
    files: Vec<(u64, u64, Option<u32>)>,
    is_gpu: bool,
    scheduler: usize,
    cores: Cores,
}

/// A VM that needs an executor.
pub(crate) struct Applicant<'a> {
    pub sharing: Sharing,
    pub files: &'a [Attachment],
    pub checksum_of: &'a dyn Fn(&Path) -> Option<u32>,
    pub gpu: Option<(&'a Gpu, CudaDriver)>,
    pub scheduler: &'a Scheduler,
    pub cores: &'a Cores,
    pub terms: Terms,
    /// Its processes, which end if the executor does.
    pub group: &'a Arc<ProcessGroup>,
    pub graph_timeout: Duration,
}

/// A VM's place in an executor. The executor runs while it has a member, and the VM ends if the executor does.
#[derive(Debug)]
pub(crate) struct Membership {
    executor: Arc<Executor>,
    _dependant: Arc<Dependant>,
    /// The executor's end of the link. macOS shuts down a socket that only an unread message holds.
    _doorbell: UnixStream,
}

/// What the executor's watchdog needs of a VM. The watchdog holds it weakly, and so forgets a VM that has left.
#[derive(Debug)]
struct Dependant {
    group: Arc<ProcessGroup>,
    graph_timeout: Duration,
}

#[derive(Debug)]
struct Executor {
    watched: Arc<Watched>,
    socket: UnixStream,
    pid: u32,
    /// It keeps the key's number from being used again.
    _scheduler: Scheduler,
}

#[derive(Debug)]
struct Watched {
    group: Arc<ProcessGroup>,
    meter: File,
    dependants: Mutex<Vec<Weak<Dependant>>>,
}

/// What `ps` says of a VM's executor.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ExecutorStatus {
    pub pid: u32,
    pub vms: usize,
    pub passes: u64,
    /// The steps that those passes have completed. Over `passes`, it is how many VMs a pass has.
    pub steps: u64,
    /// The time that it has divided among its VMs.
    pub busy_ns: u64,
    #[serde(skip)]
    pub is_waiting: bool,
}

impl Membership {
    /// Finds or starts the VM's executor. Also returns the device's end of its link.
    pub fn join(vm: &Applicant) -> Result<(Self, Link), Error> {
        let executor = match vm.sharing {
            Sharing::Private => Executor::start(vm)?,
            Sharing::Shared => Executor::find_or_start(vm)?,
        };
        let dependant = Arc::new(Dependant {
            group: Arc::clone(vm.group),
            graph_timeout: vm.graph_timeout,
        });
        let mut dependants = executor.watched.dependants.lock();
        dependants.retain(|it| it.strong_count() > 0);
        dependants.push(Arc::downgrade(&dependant));
        drop(dependants);
        let ([ours, link], terms) = (Link::pair()?, vm.terms);
        let member = Member { link, terms };
        member.send(&executor.socket)?;
        Ok((
            Self {
                executor,
                _dependant: dependant,
                _doorbell: member.link.doorbell,
            },
            ours,
        ))
    }

    pub fn status(&self) -> ExecutorStatus {
        let meter = Meter::read(&self.executor.watched.meter);
        ExecutorStatus {
            pid: self.executor.pid,
            vms: Arc::strong_count(&self.executor),
            passes: meter.replies,
            steps: meter.graphs_run,
            busy_ns: meter.busy_ns,
            is_waiting: meter.is_waiting(),
        }
    }
}

impl Executor {
    fn find_or_start(vm: &Applicant) -> Result<Arc<Self>, Error> {
        let identify = |path: &PathBuf| {
            let file = std::fs::metadata(path).at("read", path)?;
            Ok::<_, Error>((file.dev(), file.ino(), (vm.checksum_of)(path)))
        };
        let key = Key {
            files: paths(vm.files).map(identify).collect::<Result<_, _>>()?,
            is_gpu: vm.gpu.is_some(),
            scheduler: vm.scheduler.id(),
            cores: vm.cores.clone(),
        };
        let mut shared = SHARED.lock();
        shared.retain(|it| it.1.strong_count() > 0);
        let mut alike = shared
            .iter()
            .filter(|it| it.0 == key)
            .filter_map(|it| it.1.upgrade());
        if let Some(running) = alike.find(|it| it.watched.group.check().is_ok()) {
            return Ok(running);
        }
        let executor = Self::start(vm)?;
        shared.push((key, Arc::downgrade(&executor)));
        Ok(executor)
    }

    fn start(vm: &Applicant) -> Result<Arc<Self>, Error> {
        let group = ProcessGroup::new(Log::new(ROLE));
        group.cpus.get_or_init(|| vm.cores.cpus.clone());
        let meter = platform::shared_memory("meter", size_of::<Meter>() as u64)?;
        let ((socket, members), its_meter) = (UnixStream::pair()?, meter.try_clone()?);
        let turns = vm.scheduler.connect_executor()?;
        let command = worker::for_job(ROLE, |command| {
            for path in paths(vm.files) {
                command.read(path);
            }
            let gpu = vm.gpu.clone().map(|(gpu, driver)| {
                gpu.backend.grant(command);
                driver
            });
            ExecutorJob {
                config: ExecutorConfig {
                    files: vm.files.into(),
                    gpu,
                    threads: vm.cores.count,
                    no_spare_cpu: vm.cores.no_spare_cpu(),
                },
                members: command.inherit(members.into()),
                meter: command.inherit(its_meter.into()),
                scheduler: command.inherit(turns.into()),
            }
        })?;
        group.spawn(ROLE, command)?;
        let executor = Arc::new(Self {
            pid: group.pids()[0],
            watched: Arc::new(Watched {
                group,
                meter,
                dependants: Mutex::default(),
            }),
            socket,
            _scheduler: vm.scheduler.clone(),
        });
        let watched = Arc::clone(&executor.watched);
        (std::thread::Builder::new().name("executor watch".into()))
            .spawn(move || watched.watch())?;
        Ok(executor)
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.watched.group.stop(Stop::Asked);
    }
}

impl Watched {
    /// Waits until the executor has ended or hung, and then ends its VMs with the cause.
    fn watch(&self) {
        let (mut pass, mut stuck_for) = (0, Duration::ZERO);
        let cause = loop {
            if let Err(error) = self.group.wait(TICK) {
                break error;
            }
            let meter = Meter::read(&self.meter);
            if !meter.is_busy() || meter.requests != std::mem::replace(&mut pass, meter.requests) {
                stuck_for = Duration::ZERO;
            } else if !meter.is_waiting() {
                stuck_for += TICK;
            }
            // One impatient VM must not end the others.
            let limit = self.dependants().iter().map(|it| it.graph_timeout).max();
            if let Some(limit) = limit.filter(|&limit| stuck_for > limit) {
                break Error::Overrun(limit);
            }
        };
        if !matches!(cause, Error::Stopped) {
            self.group.fail(cause.to_string());
            for vm in self.dependants() {
                vm.group.fail(cause.to_string());
            }
        }
    }

    fn dependants(&self) -> Vec<Arc<Dependant>> {
        self.dependants
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }
}

fn paths(files: &[Attachment]) -> impl Iterator<Item = &PathBuf> {
    files
        .iter()
        .flat_map(|file| file.pack.iter().chain([&file.path]))
}
