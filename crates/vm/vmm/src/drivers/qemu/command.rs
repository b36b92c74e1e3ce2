//! QEMU's command line, and its jail.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use engine::{Arch, Image};
use files::At;
use strum::VariantArray;
use wire::boot::{DOORBELL_PORT, LINK_PORT, SHARED_NODE, WAKE_PORT};

use super::board::{self, Board};
use super::memory::{MemoryLayout, SHARED};
use crate::accel::KVM_DEVICE;
use crate::drivers::device::GuestEnds;
use crate::{Accel, Error};

/// The guest kernel's command line. The guest runs one program for one user, so it needs no defences or
/// accounting inside itself.
const KERNEL_ARGUMENTS: &str = "console=hvc0 quiet loglevel=4 panic=-1 mitigations=off no_timer_check tsc=reliable \
    init_on_alloc=0 numa_balancing=disable transparent_hugepage=never cryptomgr.notests audit=0 \
    lsm=capability hardened_usercopy=off randomize_kstack_offset=off psi=0 noautogroup preempt=none \
    cgroup_disable=memory,cpu,cpuacct,io,pids cpuidle.off=1 nowatchdog";

pub struct QemuMachine<'a> {
    pub arch: Arch,
    pub accel: Accel,
    pub has_second_cpu: bool,
    pub has_gicv2: bool,
    pub memory: MemoryLayout,
    /// QEMU's name for the board.
    pub board: &'a str,
    /// The image to boot. Without one, QEMU waits to be given a saved state.
    pub image: Option<&'a Image>,
    /// The files that the server reads.
    pub disks: &'a [&'a Path],
}

/// QEMU's ends of its sockets and memory.
pub struct QemuFds {
    pub device: GuestEnds,
    /// The guest's private memory.
    pub ram: File,
    pub link: UnixStream,
    pub wake: UnixStream,
    pub monitor: UnixStream,
}

impl QemuMachine<'_> {
    pub fn command(&self, fds: QemuFds) -> Result<jail::Command, Error> {
        let kind = Board::of(self.arch);
        let program = kind.qemu.find()?;
        let mut command = jail::Command::new(&program);
        grant_own_files(&mut command, &program, self.arch)?;
        let (accel, cpu) = match self.accel {
            Accel::Kvm => {
                command.device(KVM_DEVICE);
                ("kvm", "host")
            }
            Accel::Hvf => ("hvf", "host"),
            _ if self.has_second_cpu => ("tcg,thread=multi,tb-size=128", kind.emulated_cpu),
            _ => ("tcg,thread=single,tb-size=128", kind.emulated_cpu),
        };
        // Nothing runs on the second vCPU but the thread that the guest's driver moves there.
        let (cpus, cpu_list, isolation) = match self.has_second_cpu {
            true => (2, "0-1", " isolcpus=domain,managed_irq,1 irqaffinity=0"),
            false => (1, "0", ""),
        };
        let [memory, ram] = [fds.device.memory, fds.ram]
            .map(|file| platform::descriptor_path(command.inherit(file.into())));
        let [doorbell, link, wake, monitor] =
            [fds.device.doorbell, fds.link, fds.wake, fds.monitor]
                .map(|socket| command.inherit(socket.into()));
        // There QEMU waits with `select`, and would write past the end of its set.
        if cfg!(target_os = "macos") && doorbell.max(link).max(wake).max(monitor) >= 1024 {
            let cause =
                "QEMU cannot start while the gateway has over 1,000 connections and files open";
            return Err(Error::NoRoom(cause.into()));
        }

        // `-nodefaults` is what leaves the network card out. Without ioeventfd, the guest's own
        // thread rings the doorbell, and no other has to be woken first.
        let options = format!(
            "-nodefaults -no-user-config -display none -no-reboot
             -machine {board},{traits} -accel {accel} -cpu {cpu} -smp {cpus} -m {total}B
             -object memory-backend-file,id=private,size={private},mem-path={ram},share=on
             -object memory-backend-file,id=shared,size={SHARED},mem-path={memory},share=on
             -numa node,nodeid=0,cpus={cpu_list},memdev=private -numa node,nodeid={SHARED_NODE},memdev=shared
             -device virtio-serial-pci,addr=1,max_ports=4,ioeventfd=off
             -chardev stdio,id=console,signal=off -device virtconsole,chardev=console
             -chardev socket,id=link,fd={link} -device virtserialport,chardev=link,name={LINK_PORT}
             -chardev socket,id=doorbell,fd={doorbell} -device virtserialport,chardev=doorbell,name={DOORBELL_PORT}
             -chardev socket,id=wake,fd={wake} -device virtserialport,chardev=wake,name={WAKE_PORT}
             -chardev socket,id=monitor,fd={monitor} -qmp chardev:monitor",
            board = self.board,
            traits = board::options(self.arch, self.accel, self.image.is_some(), self.has_gicv2),
            total = self.memory.total(),
            private = self.memory.private,
        );
        command.args(options.split_whitespace());
        match self.image {
            Some(Image { kernel, initramfs }) => command
                .read(kernel)
                .read(initramfs)
                .args([
                    "-append",
                    &[KERNEL_ARGUMENTS, isolation].concat(),
                    "-kernel",
                ])
                .arg(kernel)
                .arg("-initrd")
                .arg(initramfs),
            None => command.args(["-incoming", "defer"]),
        };
        for (number, path) in self.disks.iter().enumerate() {
            add_disk(&mut command, number, path);
        }
        Ok(command)
    }
}

/// Adds a read-only disk. Init knows a disk by its serial number.
fn add_disk(command: &mut jail::Command, number: usize, path: &Path) {
    // On Linux, a resume would otherwise drop the whole file from the host's page cache.
    let keep_cache = if cfg!(target_os = "linux") {
        "drop-cache=off,"
    } else {
        ""
    };
    // Named as a plain file, so that QEMU never looks in it for a disk image's header.
    let drive = format!(
        "driver=file,node-name=disk{number},read-only=on,locking=off,{keep_cache}filename="
    );
    command
        .read(path)
        .arg("-blockdev")
        .arg(option(&drive, path));
    // The bus has too few slots for a model of many shards, but a slot has eight functions.
    let (slot, function) = (2 + number / 8, number % 8);
    command.arg("-device").arg(format!(
        "virtio-blk-pci,drive=disk{number},serial={number},addr={slot:x}.{function},multifunction=on"
    ));
}

/// Gives QEMU its firmware, and its libraries if it is under a prefix of its own.
fn grant_own_files(command: &mut jail::Command, program: &Path, arch: Arch) -> Result<(), Error> {
    // Asking takes a good part of the time that a resume does.
    static FIRMWARE: [OnceLock<Vec<String>>; Arch::VARIANTS.len()] = [const { OnceLock::new() }; _];
    let cached = &FIRMWARE[arch as usize];
    if cached.get().is_none() {
        let qemu = Board::of(arch).qemu;
        let found = qemu.lines(|qemu| qemu.args(["-L", "help"]))?;
        cached.get_or_init(|| found);
    }
    let program = program.canonicalize().at("read", program)?;
    let [libraries, firmware] = ["../lib", "../share/qemu"].map(|it| program.with_file_name(it));
    // Debian's QEMU 10 does not look there by itself once it has been moved.
    command.arg("-L").arg(&firmware);
    let dirs = (cached.wait().iter().map(PathBuf::from)).chain([libraries, firmware]);
    for dir in dirs.filter(|dir| dir.is_dir()) {
        command.read(dir);
    }
    Ok(())
}

/// An option that ends with `path`. In an option's value, QEMU reads two commas as one.
fn option(start: &str, path: &Path) -> OsString {
    let bytes = path.as_os_str().as_bytes();
    let parts: Vec<_> = bytes.split(|&byte| byte == b',').collect();
    OsString::from_vec([start.as_bytes(), &parts.join(&b",,"[..])].concat())
}
