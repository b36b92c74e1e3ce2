//! The two ways to start a guest: by booting it, and from a snapshot.

use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::{Arch, CacheKey, Image};
use files::At;
use platform::shared_memory;
use wire::boot::{BootConfig, GREETING};
use wire::mux::{self, Side};

use super::Board;
use super::command::{QemuFds, QemuMachine};
use super::guest::{self, QemuGuest};
use super::memory::{MemoryLayout, SHARED};
use super::monitor::{Monitor, with_timeout};
use crate::drivers::GuestSlot;
use crate::drivers::device::{Device, HostEnds};
use crate::launch::Launch;
use crate::placement::Placement;
use crate::process::ProcessGroup;
use crate::snapshot::{Conditions, Part, Snapshot, VirtualHardware, pages};
use crate::{Accel, BootInfo, Error, OnFailure, SlotPort, accel, arguments, origin, weights};

pub struct Starter<'a> {
    launch: &'a Launch<'a>,
    placement: Placement,
    conditions: Conditions,
    boot_config: BootConfig,
    memory: MemoryLayout,
    hypervisor: Result<(), accel::Obstacle>,
    slot: &'a GuestSlot,
}

/// A guest whose processes have been started, and our ends of their sockets and memory.
struct Spawned {
    hardware: VirtualHardware,
    private: File,
    shared: File,
    ends: HostEnds,
    link: UnixStream,
    wake: UnixStream,
    monitor: UnixStream,
    device: UnixStream,
}

impl<'a> Starter<'a> {
    pub fn new(launch: &'a Launch<'a>, slot: &'a GuestSlot) -> Result<Self, Error> {
        let (placement, memory) = (
            Placement::choose(launch)?,
            MemoryLayout::for_launch(launch)?,
        );
        let conditions = Conditions::of(launch.home, launch.target)?;
        Ok(Self {
            launch,
            conditions: conditions.with_gpu(placement.gpu()),
            boot_config: BootConfig {
                shared_base: memory.shared_base(launch.settings.arch()),
                files: arguments::files(launch).map(|(name, _)| name).collect(),
                arguments: arguments::for_device(launch, &placement),
            },
            placement,
            memory,
            hypervisor: accel::availability(&launch.home.cache, launch.settings.arch()),
            slot,
        })
    }

    /// The cache key of the snapshot taken after a boot from `image`.
    pub fn cache_key(&self, image: &Image) -> Result<CacheKey, Error> {
        let arch = self.launch.settings.arch();
        let words = self.boot_config.arguments.iter().map(OsString::as_os_str);
        let words = words.chain([image.initramfs.as_os_str()]);
        let key = self
            .conditions
            .key(self.launch.model)?
            .file(&Board::of(arch).qemu.find()?)?;
        Ok(words
            .fold(key, |key, word| key.bytes(word.as_encoded_bytes()))
            .bytes(self.memory.private.to_le_bytes())
            .bytes(engine::cpu_flags())
            .bytes([u8::from(self.has_cores_to_spare())])
            .bytes([u8::from(self.hypervisor.is_ok())]))
    }

    /// Whether an emulated guest may have two vCPUs. While a GPU does all the computing, cores are idle:
    /// one each for those two, the device and the rest. Another architecture's memory order would be slow.
    fn has_cores_to_spare(&self) -> bool {
        let launch = self.launch;
        !self.placement.uses_cpu() && launch.threads() >= 4 && launch.settings.arch() == Arch::HOST
    }

    /// What a boot would now have otherwise than the guest in `snapshot`, if anything.
    pub fn change_since(&self, snapshot: &Path) -> Option<&'static str> {
        let saved = Snapshot::open(snapshot).ok()?.manifest.state?.guest;
        if saved
            .capacity
            .is_some_and(|it| it != self.launch.options.capacity)
        {
            return Some("its context or its number of slots");
        }
        if saved.accel == Accel::Emulated && self.prefers_hypervisor_to(snapshot) {
            return Some("its access to the hypervisor");
        }
        let layers = saved.layers_on_cpu.zip(self.placement.layers_on_cpu())?;
        (layers.0 != layers.1).then_some("the number of its layers that fit on the GPU")
    }

    /// Whether to give up an automatic snapshot of an emulated guest.
    fn prefers_hypervisor_to(&self, snapshot: &Path) -> bool {
        let own = &self.launch.options.snapshots;
        // A base that was saved emulated would be the next source, and no better.
        let has_base = (own.iter()).any(|it| it.on_failure == OnFailure::Skip && it.path.exists());
        // A suspended VM's state is not staked on a hypervisor that failed the last time.
        let is_suspended = own.iter().any(|it| it.path == snapshot);
        let risks_state = is_suspended && accel::has_failed(&self.launch.home.cache);
        self.hypervisor.is_ok() && !has_base && !risks_state
    }

    pub fn boot(&self, image: &Image) -> Result<BootInfo, Error> {
        let (group, arch) = (self.launch.group, self.launch.settings.arch());
        let boot = |accel, deadline| {
            let hardware = VirtualHardware {
                accel,
                board: Board::of(arch).to_boot(accel)?.into(),
                has_gicv2: false,
                private_bytes: self.memory.private,
                has_second_cpu: accel == Accel::Emulated && self.has_cores_to_spare(),
                is_packed: self.placement.uses_cpu(),
                kernels: self.placement.choose_kernels(self.launch.settings.kernels),
                capacity: Some(self.launch.options.capacity),
                layers_on_cpu: self.placement.layers_on_cpu(),
                tsc_mhz: platform::tsc_mhz().filter(|_| arch == Arch::X86_64),
            };
            let spawned = self.spawn(hardware, shared_memory("mailbox", SHARED)?, Some(image))?;
            await_greeting(&spawned.link, group, deadline)?;
            Ok(spawned)
        };
        let cache = &self.launch.home.cache;
        let spawned = accel::boot_with_best(cache, self.hypervisor.clone(), &group.log, boot)?;
        self.boot_config.write(&spawned.link)?;
        self.finish(spawned, None)
    }

    pub fn resume(&self, path: &Path) -> Result<BootInfo, Error> {
        let snapshot = &Snapshot::open(path)?;
        let Some(saved) = &snapshot.manifest.state else {
            return Err(snapshot.damaged("it holds no state").into());
        };
        snapshot.check(&self.conditions.clone().with_cpu(saved.guest.accel))?;
        // The board's name goes on QEMU's command line.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.');
        if !saved.guest.board.chars().all(is_plain) {
            return Err(snapshot.damaged("it names no board of QEMU's").into());
        }
        if let Some(obstacle) = self.placement.lacks(saved.guest.kernels) {
            let cause =
                format!("it was saved with our GPU kernels, which cannot run now, as {obstacle}");
            return Err(snapshot.refused(&cause).into());
        }
        let is_emulated = saved.guest.accel == Accel::Emulated;
        if !is_emulated && let Err(obstacle) = accel::access(self.launch.settings.arch()) {
            let cause = format!("it was saved on a hypervisor, and now {obstacle}");
            return Err(snapshot.refused(&cause).into());
        }
        let outcome = self.load(saved.guest.clone(), snapshot);
        if is_emulated && outcome.is_ok() {
            self.report_emulation();
        }
        outcome.map_err(|symptom| {
            // A process that was given bad bytes may have noticed before the checksum was due.
            let damage = snapshot.verify().map_err(Error::from);
            let cause = damage.and_then(|()| self.launch.group.wait(Duration::from_millis(100)));
            match cause.err().unwrap_or(symptom) {
                error @ (Error::Stopped | Error::Snapshot(_)) => error,
                error => snapshot.refused(&error).into(),
            }
        })
    }

    /// Tells the user what would put a guest that has resumed emulated on the hypervisor.
    fn report_emulation(&self) {
        let log = &self.launch.group.log;
        match &self.hypervisor {
            Ok(()) => log.warn(format_args!(
                "The guest's CPU is emulated, as it was when it was saved; `stop`, or for a \
                 snapshot `vm restore` with --cold, lets it boot on {}",
                accel::HYPERVISOR.1
            )),
            Err(obstacle) if obstacle.fix.is_some() => accel::report_emulation(obstacle, log),
            Err(_) => {}
        }
    }

    fn load(&self, hardware: VirtualHardware, snapshot: &Snapshot) -> Result<BootInfo, Error> {
        let shared = shared_memory("mailbox", SHARED)?;
        snapshot.part(Part::Shared, |part| pages::load(part, &shared))?;
        let spawned = self.spawn(hardware, shared, None)?;
        std::thread::scope(|scope| {
            let device = scope.spawn(|| guest::load_device(snapshot, &spawned.device));
            let memory = snapshot.part(Part::Private, |part| pages::load(part, &spawned.private));
            memory.and(device.join().expect("it does not panic"))
        })?;
        self.finish(spawned, Some(snapshot))
    }

    fn spawn(
        &self,
        hardware: VirtualHardware,
        shared: File,
        image: Option<&Image>,
    ) -> Result<Spawned, Error> {
        let (launch, group) = (self.launch, self.launch.group);
        group.clear();
        let kernels = self.placement.kernels(hardware.kernels);
        let files = weights::attachments(launch, hardware.is_packed.then_some(kernels))?;
        self.placement.explain(launch, kernels);
        let (device, control) = UnixStream::pair()?;
        let (socket, ends) = Device {
            control: Some(control),
            resumes: image.is_none(),
            ..Device::new(launch, &self.placement, kernels, files)?
        }
        .start(shared.try_clone()?, group)?;

        let private = shared_memory("guest", hardware.private_bytes)?;
        let (link, wake) = (UnixStream::pair()?, UnixStream::pair()?);
        let monitor = UnixStream::pair()?;
        let fds = QemuFds {
            device: socket,
            ram: private.try_clone()?,
            link: link.1,
            wake: wake.1,
            monitor: monitor.1,
        };
        let disks: Vec<&Path> = arguments::files(launch).map(|(_, path)| path).collect();
        let machine = QemuMachine {
            arch: launch.settings.arch(),
            accel: hardware.accel,
            has_second_cpu: hardware.has_second_cpu,
            has_gicv2: hardware.has_gicv2,
            memory: MemoryLayout {
                private: hardware.private_bytes,
            },
            board: &hardware.board,
            image,
            disks: &disks,
        };
        // On Arm, KVM may refuse a QEMU that moves between big and little cores.
        let cores = launch.options.scheduler.performance_cores();
        group.spawn_on(&cores.cpus, "guest", machine.command(fds)?)?;
        Ok(Spawned {
            hardware,
            private,
            shared,
            ends,
            link: link.0,
            wake: with_timeout(wake.0)?,
            monitor: monitor.0,
            device: with_timeout(device)?,
        })
    }

    fn finish(&self, spawned: Spawned, snapshot: Option<&Snapshot>) -> Result<BootInfo, Error> {
        let kernels = self.placement.kernels(spawned.hardware.kernels);
        let mut info = BootInfo {
            accel: spawned.hardware.accel,
            guest_memory: Some(spawned.hardware.private_bytes + SHARED),
            meter: Some(spawned.ends.meter),
            is_resumed: snapshot.is_some(),
            ..self.placement.boot_info(self.launch, kernels)
        };
        if let Some(saved) = snapshot.and_then(|it| it.manifest.state.as_ref()) {
            info.capacity = saved.capacity(self.launch.header.context_length());
            info.contents = saved.contents(info.capacity.parallel);
        }
        if spawned.hardware.capacity.is_some() {
            info.origin = Some(origin::of(self.launch, &self.placement, &info)?);
            info.slot_port = SlotPort::new(Some(spawned.ends.offers));
        }
        let gpu = self.placement.gpu();
        let quota = self.launch.settings.host_quota(gpu.is_some());
        let mut guest = QemuGuest {
            target: self.launch.target.clone(),
            server: self.launch.server.clone(),
            group: Arc::clone(self.launch.group),
            // The rest is for its graphs, and the commands around its pages.
            max_device_bytes: quota + gpu.map_or(0, |gpu| gpu.info.free_bytes) + (1 << 30),
            hardware: spawned.hardware,
            conditions: self
                .conditions
                .clone()
                .with_cpu(info.accel)
                .with_slots(info.capacity.parallel),
            private: spawned.private,
            shared: spawned.shared,
            monitor: Monitor::new(spawned.monitor)?,
            wake: spawned.wake,
            device: spawned.device,
        };
        if let Some(snapshot) = snapshot {
            guest.load_machine(snapshot)?;
            guest.resume()?;
        }
        relay_http(spawned.link, self.launch)?;
        *self.slot.lock() = Some(Box::new(guest));
        Ok(info)
    }
}

fn relay_http(link: UnixStream, launch: &Launch<'_>) -> Result<(), Error> {
    let (dir, group) = (launch.dir, Arc::clone(launch.group));
    let listener = UnixListener::bind(launch.server.socket()).at("listen in", dir)?;
    std::thread::Builder::new()
        .name("http link".into())
        .spawn(move || {
            if let Err(error) = mux::run(link.into(), Side::Host(listener)) {
                group.fail(error.to_string());
            }
        })?;
    Ok(())
}

fn await_greeting(
    mut link: &UnixStream,
    group: &ProcessGroup,
    deadline: Duration,
) -> Result<(), Error> {
    const STEP: Duration = Duration::from_millis(100);
    crate::socket::set_timeouts(link, STEP)?;
    let start = Instant::now();
    let (mut greeting, mut filled) = ([0; GREETING.len()], 0);
    while start.elapsed() < deadline && filled < greeting.len() {
        match link.read(&mut greeting[filled..]) {
            Ok(count @ 1..) => filled += count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => group.wait(Duration::ZERO)?,
            // QEMU is ending, and the group will know why.
            _ => group.wait(STEP)?,
        }
    }
    if greeting != *GREETING {
        let what = "the guest's kernel did not reach init";
        return Err(Error::Deadline { what, deadline });
    }
    Ok(())
}
