//! Compiles an allow-list of system calls to a seccomp filter.
//!
//! `seccompiler` cannot compare an argument with a process id that is known only after the fork,
//! nor answer with two different errors.

use std::collections::BTreeMap;
use std::io;
use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W,
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, c_long, seccomp_data,
    sock_filter, sock_fprog,
};

use super::checked;

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;

/// The first x32 call number. x32 shares x86_64's audit architecture. No native call is as high.
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// The result of an unlisted call: that of an old kernel, so libraries fall back to a listed call.
const UNLISTED: u32 = SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();
const WRONG_ARGUMENTS: u32 = SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned();

/// An argument of a system call, counted from zero.
#[derive(Clone, Copy)]
pub(super) struct Arg(pub usize);

impl Arg {
    /// Compares an `int`. The kernel ignores the upper half of its register, and so must we.
    pub fn is(self, value: i32) -> Check {
        self.masked(!0, value)
    }

    /// Compares the bits of an `int` that `mask` selects.
    pub fn masked(self, mask: i32, value: i32) -> Check {
        let expected = Expected::Value(value.cast_unsigned());
        self.half(0, mask.cast_unsigned(), expected)
    }

    pub fn is_own_pid(self) -> Check {
        self.half(0, !0, Expected::OwnPid)
    }

    /// Compares the whole register, as a pointer needs.
    #[expect(clippy::cast_possible_truncation, reason = "each half is compared")]
    pub fn is_exactly(self, value: u64) -> [Check; 2] {
        [0, 1].map(|half| self.half(half, !0, Expected::Value((value >> (32 * half)) as u32)))
    }

    /// Compares half of the register. Both architectures are little-endian, so half 0 is the lower.
    fn half(self, half: usize, mask: u32, expected: Expected) -> Check {
        Check {
            offset: offset_of!(seccomp_data, args) + 8 * self.0 + 4 * half,
            mask,
            expected,
        }
    }
}

/// A comparison of 32 bits, the most that a filter can load.
#[derive(Clone, Copy)]
pub(super) struct Check {
    offset: usize,
    mask: u32,
    expected: Expected,
}

#[derive(Clone, Copy)]
enum Expected {
    Value(u32),
    OwnPid,
}

/// For each call, the rules that allow it. Each rule is a list of checks that must all pass.
#[derive(Default)]
pub(super) struct AllowList(BTreeMap<c_long, Vec<Vec<Check>>>);

impl AllowList {
    pub fn allow(&mut self, calls: &[c_long]) {
        for &call in calls {
            self.allow_if(call, []);
        }
    }

    pub fn allow_if(&mut self, call: c_long, checks: impl Into<Vec<Check>>) {
        self.0.entry(call).or_default().push(checks.into());
    }

    pub fn allow_values(&mut self, call: c_long, arg: Arg, values: &[i32]) {
        for &value in values {
            self.allow_if(call, [arg.is(value)]);
        }
    }
}

/// A compiled filter, complete but for the child's process id.
pub(super) struct Filter {
    code: Vec<sock_filter>,
    /// The instructions that compare with the child's process id.
    own_pid_at: Vec<usize>,
}

impl Filter {
    pub fn new(list: &AllowList) -> Self {
        let mut filter = Self {
            code: Vec::new(),
            own_pid_at: Vec::new(),
        };
        // Under another ABI the same numbers mean other calls.
        filter.load(offset_of!(seccomp_data, arch));
        let foreign = filter.branch(BPF_JEQ, AUDIT_ARCH);
        filter.code[foreign].jt = 1;
        filter.emit(BPF_RET, SECCOMP_RET_KILL_PROCESS);
        filter.load(offset_of!(seccomp_data, nr));
        let native = filter.branch(BPF_JGE, FIRST_X32_CALL);
        filter.emit(BPF_RET, SECCOMP_RET_KILL_PROCESS);
        filter.otherwise_here(native);

        // A plain search is enough: the kernel caches the verdict on calls that are always allowed.
        for (&call, rules) in &list.0 {
            let number = u32::try_from(call).expect("call numbers are small");
            let other_call = filter.branch(BPF_JEQ, number);
            for checks in rules {
                filter.allow_if(checks);
            }
            filter.emit(BPF_RET, WRONG_ARGUMENTS);
            filter.otherwise_here(other_call);
        }
        filter.emit(BPF_RET, UNLISTED);
        filter
    }

    /// Confines the calling process. Async-signal-safe.
    pub fn enforce(&mut self) -> io::Result<()> {
        let pid = std::process::id();
        for &at in &self.own_pid_at {
            self.code[at].k = pid;
        }
        let program = sock_fprog {
            len: u16::try_from(self.code.len()).map_err(|_| rustix::io::Errno::TOOBIG)?,
            filter: self.code.as_mut_ptr(),
        };
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: no safe wrapper exists. `program` describes `self.code`, which the kernel copies.
        checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, 0, &raw const program) })?;
        Ok(())
    }

    fn allow_if(&mut self, checks: &[Check]) {
        let failures: Vec<usize> = checks.iter().map(|check| self.check(check)).collect();
        self.emit(BPF_RET, SECCOMP_RET_ALLOW);
        for failure in failures {
            self.otherwise_here(failure);
        }
    }

    fn check(&mut self, check: &Check) -> usize {
        self.load(check.offset);
        if check.mask != !0 {
            self.emit(BPF_ALU | BPF_AND, check.mask);
        }
        match check.expected {
            Expected::Value(value) => self.branch(BPF_JEQ, value),
            Expected::OwnPid => {
                let at = self.branch(BPF_JEQ, 0);
                self.own_pid_at.push(at);
                at
            }
        }
    }

    fn load(&mut self, offset: usize) {
        let offset = u32::try_from(offset).expect("`seccomp_data` is small");
        self.emit(BPF_LD | BPF_W | BPF_ABS, offset);
    }

    /// Emits a branch that continues if the comparison holds, or jumps to [`Self::otherwise_here`].
    fn branch(&mut self, comparison: u32, operand: u32) -> usize {
        self.emit(BPF_JMP | comparison, operand);
        self.code.len() - 1
    }

    fn otherwise_here(&mut self, branch: usize) {
        let distance = self.code.len() - branch - 1;
        self.code[branch].jf = u8::try_from(distance).expect("no call has so many tests");
    }

    fn emit(&mut self, opcode: u32, k: u32) {
        self.code.push(sock_filter {
            code: u16::try_from(opcode).expect("opcodes have 16 bits"),
            jt: 0,
            jf: 0,
            k,
        });
    }
}
