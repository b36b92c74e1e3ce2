//! What a jailed process cannot do. Each refusal has a control that shows the action can succeed.

#![cfg(target_os = "linux")]

mod support;

use std::fs;
use std::io::Read;
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};

use libc::{EACCES, ELIBACC, ENOSYS, EPERM};
use support::{first_line, jailed, probe, unconfined};
use tempfile::TempDir;

type Grant = for<'a> fn(&'a mut jail::Command, &str) -> &'a mut jail::Command;

const NOTHING: Grant = |command, _| command;
const READ: Grant = |command, path| command.read(path);
const WRITE: Grant = |command, path| command.write(path);
const DEVICE: Grant = |command, path| command.device(path);
const LISTEN: Grant = |command, path| command.listen_in(path);
const EVERYTHING: Grant = |command, path| command.write(path).listen_in(path);

/// A folder that holds one file, named `file`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        fs::write(folder.path("file"), "secret").unwrap();
        folder
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.0.path().display())
    }

    /// Runs `action` in a jail that has `grant` on this folder. Returns its error number, or 0.
    fn errno(&self, grant: Grant, action: &[&str]) -> i32 {
        errno(grant, &self.path(""), action)
    }
}

fn status(command: jail::Command) -> ExitStatus {
    command.spawn().unwrap().wait().unwrap()
}

fn errno(grant: Grant, path: &str, action: &[&str]) -> i32 {
    let mut command = jailed(action);
    grant(&mut command, path);
    status(command).code().unwrap()
}

/// Asserts that `action` fails whatever is granted in `folder`, and works outside a jail.
///
/// `ENOSYS` always counts, as a jail with fewer grants lists fewer calls.
#[track_caller]
fn assert_stopped(folder: &Folder, action: &[&str], expected: i32) {
    for grant in [NOTHING, EVERYTHING] {
        let errno = folder.errno(grant, action);
        let allowed = [expected, ENOSYS];
        assert!(allowed.contains(&errno), "{action:?} gave {errno}");
    }
    let control = unconfined(action).status().unwrap();
    assert!(control.success(), "unconfined, {action:?} gave {control}");
}

#[test]
fn this_kernel_leaves_no_gap() {
    assert_eq!(jail::Protections::probe().missing(), [""; 0]);
}

#[test]
fn reads_only_what_is_granted() {
    let (own, other) = (Folder::new(), Folder::new());
    for action in [["read", &other.path("file")], ["list", &other.path("")]] {
        assert_stopped(&own, &action, EACCES);
        assert_eq!(other.errno(READ, &action), 0);
    }
}

#[test]
fn a_granted_file_does_not_open_its_neighbours() {
    let folder = Folder::new();
    let (file, neighbour) = (folder.path("file"), folder.path("neighbour"));
    fs::write(&neighbour, "secret").unwrap();
    for (grant, action) in [(READ, "read"), (WRITE, "write")] {
        assert_eq!(errno(grant, &file, &[action, &neighbour]), EACCES);
        assert_eq!(errno(grant, &file, &[action, &file]), 0);
    }
}

#[test]
fn a_link_does_not_lead_out() {
    let (own, other) = (Folder::new(), Folder::new());
    std::os::unix::fs::symlink(other.path("file"), own.path("link")).unwrap();
    assert_stopped(&own, &["read", &own.path("link")], EACCES);
}

#[test]
fn writes_only_what_is_granted() {
    for [action, name] in [["write", "file"], ["write", "new"], ["remove", "file"]] {
        let folder = Folder::new();
        let action = [action, &folder.path(name)];
        for grant in [NOTHING, READ, LISTEN] {
            assert_eq!(folder.errno(grant, &action), EACCES);
        }
        assert_eq!(fs::read(folder.path("file")).unwrap(), b"secret");
        assert_eq!(folder.errno(WRITE, &action), 0);
    }
}

#[test]
fn cannot_change_files_in_ways_that_landlock_misses() {
    let folder = Folder::new();
    assert_stopped(&folder, &["truncate", &folder.path("file")], EPERM);
    assert_stopped(&folder, &["chmod", &folder.path("file")], ENOSYS);
    assert_stopped(&folder, &["symlink", &folder.path("link")], ENOSYS);
}

#[test]
fn opens_only_granted_devices() {
    let action = ["read", "/dev/full"];
    assert_eq!(errno(NOTHING, "", &action), EACCES);
    assert_eq!(errno(DEVICE, "/dev/full", &action), 0);
}

#[test]
fn sees_itself_in_proc_and_no_other_process() {
    let folder = Folder::new();
    for path in ["/proc/self/maps", "/proc/cpuinfo", "/dev/urandom"] {
        assert_eq!(folder.errno(NOTHING, &["read", path]), 0, "{path}");
    }
    for name in ["maps", "cmdline", "environ"] {
        let path = format!("/proc/{}/{name}", process::id());
        assert_stopped(&folder, &["read", &path], EACCES);
    }
}

#[test]
fn loads_only_granted_libraries() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let library = maps.split_whitespace().find(|w| w.contains("/libgcc_s"));
    let folder = Folder::new();
    let copy = folder.path("copy.so");
    fs::copy(library.unwrap(), &copy).unwrap();
    assert_eq!(folder.errno(NOTHING, &["load", &copy]), ELIBACC);
    assert_eq!(folder.errno(READ, &["load", &copy]), 0);
}

#[test]
fn cannot_reach_the_network() {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    for (action, address) in [("tcp", tcp.local_addr()), ("udp", udp.local_addr())] {
        let address = address.unwrap().to_string();
        assert_stopped(&Folder::new(), &[action, &address], EPERM);
    }
}

#[test]
fn cannot_reach_unix_sockets_even_in_its_own_folder() {
    let folder = Folder::new();
    let (stream, datagram) = (folder.path("stream"), folder.path("datagram"));
    let _listeners = (
        UnixListener::bind(&stream).unwrap(),
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&stream).unwrap()).unwrap(),
        UnixDatagram::bind(&datagram).unwrap(),
    );
    assert_stopped(&folder, &["unix", &stream], ENOSYS);
    assert_stopped(&folder, &["abstract", &stream], ENOSYS);
    assert_stopped(&folder, &["datagram", &datagram], EPERM);
}

#[test]
fn listens_only_where_granted() {
    let (own, other) = (Folder::new(), Folder::new());
    let socket = own.path("socket");
    assert_eq!(own.errno(WRITE, &["bind", &socket]), ENOSYS);
    assert_eq!(other.errno(LISTEN, &["bind", &socket]), EACCES);

    let mut command = jailed(&["serve", "socket"]);
    command.current_dir(own.path("")).listen_in(own.path(""));
    let mut server = command.spawn().unwrap();
    first_line(&mut server);
    let mut reply = String::new();
    let mut client = UnixStream::connect(&socket).unwrap();
    client.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "hello");
    assert!(server.wait().unwrap().success());
}

#[test]
fn cannot_run_a_program() {
    for action in [&["exec", &probe()][..], &["exec-loader"], &["exec-memfd"]] {
        assert_stopped(&Folder::new(), action, EPERM);
    }
}

#[test]
fn has_threads_but_cannot_fork() {
    assert!(status(jailed(&["threads"])).success());
    assert_stopped(&Folder::new(), &["fork"], EPERM);
}

#[test]
fn signals_and_limits_only_itself() {
    assert!(status(jailed(&["signal-self"])).success());
    assert_eq!(status(jailed(&["abort"])).signal(), Some(libc::SIGABRT));
    assert_stopped(&Folder::new(), &["signal-parent"], EPERM);
    assert_stopped(&Folder::new(), &["limit-parent"], EPERM);
}

#[test]
fn cannot_clear_its_parent_death_signal() {
    assert_stopped(&Folder::new(), &["clear-death-signal"], EPERM);
}

#[test]
fn a_call_from_another_abi_is_fatal() {
    assert_eq!(status(jailed(&["x32"])).signal(), Some(libc::SIGSYS));
    assert!(unconfined(&["x32"]).status().unwrap().success());
}

#[test]
fn only_a_child_with_a_gpu_makes_its_drivers_requests() {
    const GPU: Grant = |command, _| command.gpu();
    let is_filtered = |grant, request: u32| {
        [EPERM, ENOSYS].contains(&errno(grant, "", &["ioctl", &request.to_string()]))
    };
    // NVIDIA's `NV_ESC_RM_ALLOC` and `UVM_INITIALIZE`, and WSL2's `LX_DXENUMADAPTERS2`.
    for request in [0xc030_462b, 0x3000_0001, 0xc010_4714] {
        assert!(is_filtered(NOTHING, request) && !is_filtered(GPU, request));
    }
    // `DRM_IOCTL_VERSION`.
    assert!(is_filtered(GPU, 0xc040_6400));
}
