//! Which system calls a child may make. Any other call fails.
//!
//! The list serves glibc, libgomp, Rust's standard library, llama.cpp and QEMU. It leaves out
//! what Landlock does not check, such as changes to a file's mode, owner, times and attributes,
//! and repeats what only a recent Landlock checks.

use libc::*;

use super::bpf::{AllowList, Arg};
use super::exec::Cookie;
use crate::Command;
use crate::command::Access;

pub(super) fn allowed(command: &Command, cookie: Cookie) -> AllowList {
    let mut list = AllowList::default();
    for calls in [
        MEMORY,
        THREADS,
        OWN_SIGNALS,
        TIME,
        SYSTEM_INFO,
        DESCRIPTORS,
        PATHS,
        OLDER_FORMS,
    ] {
        list.allow(calls);
    }
    own_process(&mut list);
    opening(&mut list);
    descriptor_controls(&mut list);
    sockets(&mut list);
    if command.has_grant(Access::Listen) {
        listening(&mut list);
    }
    if command.has_grant(Access::Device) {
        list.allow_if(SYS_ioctl, [Arg(1).masked(IOCTL_TYPE, KVM_IOCTLS)]);
    }
    if command.gpu {
        super::nvidia::allow(&mut list);
    }
    let has_cookie = [Arg(3).is_exactly(cookie[0]), Arg(4).is_exactly(cookie[1])];
    list.allow_if(SYS_execve, has_cookie.concat());
    list
}

pub(super) const IOCTL_TYPE: c_int = 0xff00;
const KVM_IOCTLS: c_int = 0xae00;

// Names that `libc` lacks on one architecture or both.
const PR_SVE_GET_VL: c_int = 51;
const PR_SME_GET_VL: c_int = 64;
#[cfg(target_arch = "aarch64")]
#[expect(non_upper_case_globals, reason = "named as `libc` names it on x86_64")]
const SYS_renameat: c_long = 38;

#[rustfmt::skip]
const MEMORY: &[c_long] = &[
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_mincore, SYS_msync,
    SYS_mlock, SYS_mlock2, SYS_mlockall, SYS_munlock, SYS_munlockall, SYS_membarrier,
    SYS_memfd_create, SYS_mbind, SYS_get_mempolicy, SYS_set_mempolicy,
];

#[rustfmt::skip]
const THREADS: &[c_long] = &[
    SYS_futex, SYS_set_robust_list, SYS_set_tid_address, SYS_rseq, SYS_sched_yield,
    SYS_exit, SYS_exit_group,
    // Threads are pinned by their id, and a filter cannot tell ours from another process's.
    SYS_sched_setaffinity,
];

#[rustfmt::skip]
const OWN_SIGNALS: &[c_long] = &[
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigsuspend,
    SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_signalfd4, SYS_restart_syscall,
];

#[rustfmt::skip]
const TIME: &[c_long] = &[
    SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday, SYS_clock_nanosleep, SYS_nanosleep,
    SYS_timerfd_create, SYS_timerfd_settime, SYS_timerfd_gettime, SYS_getitimer, SYS_setitimer,
];

#[rustfmt::skip]
const SYSTEM_INFO: &[c_long] = &[
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getresuid, SYS_getgid,
    SYS_getegid, SYS_getresgid, SYS_getrusage, SYS_times, SYS_getcpu, SYS_getpriority,
    SYS_sched_getaffinity, SYS_sched_getparam, SYS_sched_getscheduler, SYS_sched_get_priority_min,
    SYS_sched_get_priority_max, SYS_uname, SYS_sysinfo, SYS_getrandom,
];

#[rustfmt::skip]
const DESCRIPTORS: &[c_long] = &[
    SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_preadv2, SYS_getdents64, SYS_lseek,
    SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_ftruncate, SYS_fallocate,
    SYS_fsync, SYS_fdatasync, SYS_fadvise64, SYS_flock, SYS_fstat, SYS_fstatfs,
    SYS_close, SYS_close_range, SYS_dup, SYS_dup3, SYS_pipe2, SYS_eventfd2,
    SYS_ppoll, SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2,
];

/// Calls on paths. Landlock checks the ones that write, and the others only read metadata.
#[rustfmt::skip]
const PATHS: &[c_long] = &[
    SYS_mkdirat, SYS_unlinkat, SYS_renameat, SYS_umask, SYS_getcwd, SYS_chdir, SYS_fchdir,
    SYS_newfstatat, SYS_statx, SYS_statfs, SYS_faccessat, SYS_faccessat2, SYS_readlinkat,
];

/// x86_64's own names for the above, and `arch_prctl` for thread-local storage and AMX.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const OLDER_FORMS: &[c_long] = &[
    SYS_mkdir, SYS_rmdir, SYS_unlink, SYS_rename, SYS_stat, SYS_lstat, SYS_access, SYS_readlink,
    SYS_dup2, SYS_pipe, SYS_poll, SYS_select, SYS_epoll_create, SYS_epoll_wait,
    SYS_time, SYS_alarm, SYS_pause, SYS_arch_prctl,
];
#[cfg(target_arch = "aarch64")]
const OLDER_FORMS: &[c_long] = &[];

/// Allows the calls that could create or reach another process, restricted to this process.
fn own_process(list: &mut AllowList) {
    // `clone3` keeps its flags where a filter cannot look. Unlisted, it makes libc use `clone`.
    const NAMESPACES: c_int = CLONE_NEWNS
        | CLONE_NEWCGROUP
        | CLONE_NEWUTS
        | CLONE_NEWIPC
        | CLONE_NEWUSER
        | CLONE_NEWPID
        | CLONE_NEWNET;
    list.allow_if(
        SYS_clone,
        [Arg(0).masked(CLONE_THREAD | NAMESPACES, CLONE_THREAD)],
    );

    for call in [
        SYS_kill,
        SYS_tgkill,
        SYS_rt_sigqueueinfo,
        SYS_rt_tgsigqueueinfo,
    ] {
        list.allow_if(call, [Arg(0).is_own_pid()]);
    }
    for call in [SYS_prlimit64, SYS_sched_setscheduler, SYS_sched_setparam] {
        list.allow_if(call, [Arg(0).is(0)]);
        list.allow_if(call, [Arg(0).is_own_pid()]);
    }
    let one_process = Arg(0).is(PRIO_PROCESS.cast_signed());
    list.allow_if(SYS_setpriority, [one_process, Arg(1).is(0)]);

    // No `PR_SET_PDEATHSIG` and no change of user: either would clear the parent-death signal.
    // No `PR_GET_AUXV`, so that code which needs it fails on every kernel, and not only before 6.4.
    #[rustfmt::skip]
    list.allow_values(SYS_prctl, Arg(0), &[
        PR_SET_NAME, PR_GET_NAME, PR_SET_VMA, PR_SET_TIMERSLACK, PR_MCE_KILL,
        PR_GET_NO_NEW_PRIVS, PR_CAPBSET_READ, PR_SVE_GET_VL, PR_SME_GET_VL,
    ]);
}

fn opening(list: &mut AllowList) {
    let mut allow = |call, flags: Arg| {
        // Before ABI 3, Landlock lets `O_TRUNC` empty a file that is only readable. It never
        // checks the fourth access mode, which neither reads nor writes.
        list.allow_if(call, [flags.masked(O_ACCMODE | O_TRUNC, O_RDONLY)]);
        list.allow_if(call, [flags.masked(O_ACCMODE, O_WRONLY)]);
        list.allow_if(call, [flags.masked(O_ACCMODE, O_RDWR)]);
    };
    allow(SYS_openat, Arg(2));
    #[cfg(target_arch = "x86_64")]
    allow(SYS_open, Arg(1));

    // A whiteout is a device node.
    let no_whiteout = Arg(4).masked(RENAME_WHITEOUT.cast_signed(), 0);
    list.allow_if(SYS_renameat2, [no_whiteout]);
}

fn descriptor_controls(list: &mut AllowList) {
    #[rustfmt::skip]
    list.allow_values(SYS_fcntl, Arg(1), &[
        F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_ADD_SEALS, F_GET_SEALS,
        F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW,
    ]);
    // `O_ASYNC`, like `F_SETOWN`, has the kernel send signals to others.
    list.allow_if(SYS_fcntl, [Arg(1).is(F_SETFL), Arg(2).masked(O_ASYNC, 0)]);

    // A terminal may be asked about, but not changed or typed into.
    #[expect(clippy::cast_possible_truncation, reason = "the kernel reads 32 bits")]
    let requests = [
        FIONBIO, FIONREAD, FIOCLEX, FIONCLEX, TCGETS, TCGETS2, TIOCGWINSZ,
    ]
    .map(|r| r as c_int);
    list.allow_values(SYS_ioctl, Arg(1), &requests);
}

pub(super) const SOCKET_TYPE: c_int = !(SOCK_CLOEXEC | SOCK_NONBLOCK);

/// Allows I/O on sockets that are already connected.
fn sockets(list: &mut AllowList) {
    // `sendmsg` keeps its address where a filter cannot look. It is safe because a child never
    // has a socket on which the kernel would use one.
    #[rustfmt::skip]
    list.allow(&[
        SYS_sendmsg, SYS_recvmsg, SYS_recvfrom, SYS_shutdown, SYS_getsockname, SYS_getpeername,
        SYS_getsockopt,
    ]);
    list.allow_if(SYS_sendto, Arg(4).is_exactly(0));
    for kind in [SOCK_STREAM, SOCK_SEQPACKET] {
        let unix = [Arg(0).is(AF_UNIX), Arg(1).masked(SOCKET_TYPE, kind)];
        list.allow_if(SYS_socketpair, unix);
    }
    // Other options reach far into the kernel, for example to attach BPF programs.
    for option in [SO_RCVTIMEO, SO_SNDTIMEO, SO_RCVBUF, SO_SNDBUF, SO_REUSEADDR] {
        list.allow_if(SYS_setsockopt, [Arg(1).is(SOL_SOCKET), Arg(2).is(option)]);
    }
}

/// Allows listening on Unix sockets. Landlock decides where a socket may be bound.
fn listening(list: &mut AllowList) {
    let unix_stream = [Arg(0).is(AF_UNIX), Arg(1).masked(SOCKET_TYPE, SOCK_STREAM)];
    list.allow_if(SYS_socket, unix_stream);
    list.allow(&[SYS_bind, SYS_listen, SYS_accept, SYS_accept4]);
}
