//! What NVIDIA's CUDA library needs beyond what every child gets.

use std::path::PathBuf;

use libc::*;

use super::bpf::{AllowList, Arg};
use super::syscalls::{IOCTL_TYPE, SOCKET_TYPE};

/// Files that describe the driver, the GPUs and the address space.
pub(super) const SYSTEM_INFO: &[&str] = &[
    "/proc/devices",
    "/proc/driver/nvidia",
    "/proc/modules",
    "/proc/sys/vm/mmap_min_addr",
    "/sys/devices/system/memory",
    "/sys/module/nvidia",
    "/sys/module/nvidia_uvm",
];

/// The device nodes for compute. The nodes for displays and for profiling are left out.
pub(super) fn nodes() -> impl Iterator<Item = PathBuf> {
    let names = ["ctl".to_owned(), "-uvm".to_owned()].into_iter();
    names
        .chain((0..16).map(|index| index.to_string()))
        .map(|name| PathBuf::from(format!("/dev/nvidia{name}")))
        .filter(|node| node.exists())
}

pub(super) fn allow(list: &mut AllowList) {
    // The main driver's requests are of type `F`, and those for unified memory have no type.
    for r#type in [c_int::from(b'F') << 8, 0] {
        list.allow_if(SYS_ioctl, [Arg(1).masked(IOCTL_TYPE, r#type)]);
    }
    // CUDA does not start unless it can listen on an abstract socket, for sharing memory with other
    // processes. It still cannot accept or connect.
    let packets = Arg(1).masked(SOCKET_TYPE, SOCK_SEQPACKET);
    list.allow_if(SYS_socket, [Arg(0).is(AF_UNIX), packets]);
    list.allow(&[SYS_bind, SYS_listen]);
    let credentials = [Arg(1).is(SOL_SOCKET), Arg(2).is(SO_PASSCRED)];
    list.allow_if(SYS_setsockopt, credentials);
}
