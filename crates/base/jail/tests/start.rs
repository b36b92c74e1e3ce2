//! What a child starts with, how long it lives, and what is said when it cannot start.

#![cfg(target_os = "linux")]

mod support;

use std::io::{self, Read};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::Duration;
use std::{fs, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, getsid, kill_process, pidfd_open};
use support::{first_line, jailed, unconfined};

fn output(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

fn refusal(command: jail::Command) -> String {
    command.spawn().unwrap_err().to_string()
}

#[test]
fn the_environment_holds_only_what_was_set() {
    let mut command = jailed(&["environment"]);
    command.env("A", "first").env("A", "last").env("B", "x=y");
    assert_eq!(output(command.spawn().unwrap()), "A=last\nB=x=y\n");
    assert_ne!(output(unconfined(&["environment"]).spawn().unwrap()), "");
}

#[test]
fn no_stray_descriptor_leaks() {
    // Unlike all that Rust opens, a plain `dup` survives an exec.
    let stray = rustix::io::dup(io::stderr()).unwrap();
    let control = output(unconfined(&["descriptors"]).spawn().unwrap());
    assert!(control.contains(&format!("\n{}\n", stray.as_raw_fd())));

    let mut command = jailed(&["descriptors"]);
    let given = command.inherit(UnixStream::pair().unwrap().0.into());
    let listed = output(command.spawn().unwrap());
    assert_eq!(listed, format!("0\n1\n2\n{given}\n"));
}

#[test]
fn an_inherited_descriptor_is_taken_once_and_our_copy_closes() {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let mut command = jailed(&["take"]);
    let fd = command.inherit(theirs.into());
    command.arg(fd.to_string());
    output(command.spawn().unwrap());

    let mut refusals = String::new();
    let timeout = Duration::from_secs(20);
    ours.set_read_timeout(Some(timeout)).unwrap();
    ours.read_to_string(&mut refusals).unwrap();
    let reasons: Vec<_> = (refusals.lines())
        .map(|line| line.splitn(3, ' ').last().unwrap())
        .collect();
    let expected = [
        "was already taken",
        "was not inherited",
        "is a standard stream",
        "is not open",
        "is not open",
    ];
    assert_eq!(reasons, expected);
}

#[test]
fn a_socket_that_could_reach_out_is_not_handed_over() {
    let datagram = UnixDatagram::unbound().unwrap();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    for socket in [datagram.into(), tcp.into()] {
        let mut command = jailed(&["nothing"]);
        command.inherit(socket);
        assert!(refusal(command).contains("only Unix stream"));
    }
}

#[test]
fn a_child_has_no_privileges_no_terminal_and_no_core_dumps() {
    let mut child = jailed(&["wait"]).spawn().unwrap();
    first_line(&mut child);
    let pid = Pid::from_child(&child);
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let rest = text.lines().find_map(|line| line.strip_prefix(name));
        let words = rest.unwrap().split_whitespace();
        words.collect::<Vec<_>>().join(" ")
    };
    assert_eq!(field("status", "NoNewPrivs:"), "1");
    assert_eq!(field("status", "Seccomp:"), "2");
    let capabilities = u64::from_str_radix(&field("status", "CapPrm:"), 16).unwrap();
    assert_eq!(capabilities & !(1 << 1), 0, "more than CAP_DAC_OVERRIDE");
    let core_limit = field("limits", "Max core file size");
    assert!(["0 0 bytes", "1 1 bytes"].contains(&core_limit.as_str()));
    assert_eq!(getsid(Some(pid)), Ok(pid));
    assert_ne!(getsid(None), Ok(pid));
    child.kill().unwrap();
    child.wait().unwrap();
}

/// Kills a process that has started a child. Returns whether the child dies within `timeout`.
fn dies_with_its_parent(how: &str, timeout: Duration) -> bool {
    let mut parent = unconfined(&["start", how]).spawn().unwrap();
    let pid = Pid::from_raw(first_line(&mut parent).parse().unwrap()).unwrap();
    let child = pidfd_open(pid, PidfdFlags::empty()).unwrap();
    parent.kill().unwrap();
    parent.wait().unwrap();
    let timeout = timeout.try_into().unwrap();
    let died = poll(&mut [PollFd::new(&child, PollFlags::IN)], Some(&timeout)).unwrap() == 1;
    if !died {
        kill_process(pid, Signal::KILL).unwrap();
    }
    died
}

#[test]
fn children_die_when_the_parent_is_killed() {
    assert!(dies_with_its_parent("jailed", Duration::from_secs(20)));
    assert!(dies_with_its_parent("tethered", Duration::from_secs(20)));
    assert!(!dies_with_its_parent("plain", Duration::from_millis(300)));
}

#[test]
fn children_outlive_the_thread_that_spawned_them() {
    let spawning = thread::spawn(|| {
        let mut children = [
            jailed(&["wait"]).spawn().unwrap(),
            jail::spawn_with_death_signal(unconfined(&["wait"])).unwrap(),
        ];
        for child in &mut children {
            first_line(child);
        }
        children
    });
    let children = spawning.join().unwrap();
    // The kernel sends death signals a moment after it lets a join return.
    thread::sleep(Duration::from_millis(300));
    for mut child in children {
        kill_process(Pid::from_child(&child), Signal::USR1).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGUSR1));
    }
}

#[test]
fn a_failure_names_the_path_and_the_cause() {
    let dir = tempfile::tempdir().unwrap();
    let (absent, text) = (dir.path().join("absent"), dir.path().join("text"));
    let not_found = format!("{}: No such file or directory", absent.display());
    assert!(refusal(jail::Command::new(&absent)).contains(&not_found));

    let mut command = jailed(&["nothing"]);
    command.read(&absent);
    assert!(refusal(command).contains(&not_found));

    let mut command = jailed(&["nothing"]);
    command.current_dir(&absent);
    assert!(refusal(command).contains(&not_found));

    // This failure is only found by the exec, inside the jail.
    fs::write(&text, "").unwrap();
    let denied = format!("cannot start {}: Permission denied", text.display());
    assert!(refusal(jail::Command::new(&text)).contains(&denied));

    assert!(refusal(jail::Command::new("true")).contains("must be absolute"));
    assert!(refusal(jailed(&["a\0b"])).contains("NUL"));
}
