//! The one exec that a jail allows.
//!
//! The filter is in force before the program starts, so it must let `execve` through once. It
//! does so only when two registers that the call ignores hold a random cookie. The exec wipes the
//! registers and the memory that held it, and a process cannot read its own filter.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::{io, iter};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Command, Error};

/// The random values that `execve` must carry as its fourth and fifth arguments.
pub(super) type Cookie = [u64; 2];

pub(super) struct Exec {
    program: CString,
    args: StringArray,
    env: StringArray,
    cookie: Cookie,
}

impl Exec {
    pub fn new(command: &Command) -> Result<Self, Error> {
        let program = command.program.as_os_str();
        let args = iter::once(program).chain(command.args.iter().map(OsString::as_os_str));
        let env = (command.env.iter())
            .map(|(name, value)| [name.as_os_str(), value].join(OsStr::new("=")));
        Ok(Self {
            program: c_string(program)?,
            args: StringArray::new(args)?,
            env: StringArray::new(env)?,
            cookie: random_cookie().map_err(|cause| Error::Confine {
                program: command.program.clone(),
                step: "get random bytes",
                cause,
            })?,
        })
    }

    pub fn cookie(&self) -> Cookie {
        self.cookie
    }

    /// Replaces this process with the program. Async-signal-safe.
    pub fn run(&self) -> io::Result<Infallible> {
        // SAFETY: no wrapper sets the spare registers. The path ends in NUL, both arrays end in a
        // null pointer, and `self` owns all that they point to.
        unsafe {
            libc::syscall(
                libc::SYS_execve,
                self.program.as_ptr(),
                self.args.addresses.as_ptr(),
                self.env.addresses.as_ptr(),
                self.cookie[0],
                self.cookie[1],
            )
        };
        Err(io::Error::last_os_error())
    }
}

/// A C `char *[]`. Only the kernel follows the pointers, so they are kept as plain addresses,
/// which may move between threads.
struct StringArray {
    addresses: Vec<usize>,
    _strings: Vec<CString>,
}

impl StringArray {
    fn new(items: impl Iterator<Item = impl AsRef<OsStr>>) -> Result<Self, Error> {
        let strings = items
            .map(|item| c_string(item.as_ref()))
            .collect::<Result<Vec<_>, _>>()?;
        let addresses = strings.iter().map(|s| s.as_ptr().expose_provenance());
        Ok(Self {
            addresses: addresses.chain([0]).collect(),
            _strings: strings,
        })
    }
}

fn c_string(text: &OsStr) -> Result<CString, Error> {
    CString::new(text.as_bytes()).map_err(|_| Error::Nul(text.into()))
}

fn random_cookie() -> io::Result<Cookie> {
    let mut words = [[0; 8]; 2];
    // A request this small is never cut short.
    getrandom(words.as_flattened_mut(), GetRandomFlags::empty())?;
    Ok(words.map(u64::from_ne_bytes))
}
