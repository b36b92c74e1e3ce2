//! A jailed command and its grants, independent of the operating system.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use crate::{Error, inherited, os};

/// What a child may do with a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    Device,
    Listen,
}

/// A program to start in a jail.
///
/// Its environment starts empty and its stdin is `/dev/null`. A granted path must exist when the
/// child is spawned; a relative one starts at our working directory, not the child's.
#[derive(Debug)]
pub struct Command {
    pub(crate) program: PathBuf,
    pub(crate) args: Vec<OsString>,
    pub(crate) env: BTreeMap<OsString, OsString>,
    pub(crate) current_dir: Option<PathBuf>,
    pub(crate) grants: Vec<(PathBuf, Access)>,
    pub(crate) gpu: bool,
    pub(crate) cpus: Vec<usize>,
    pub(crate) inherited: Vec<OwnedFd>,
    pub(crate) stdout: Stdio,
    pub(crate) stderr: Stdio,
}

impl Command {
    /// A command for `program`, the absolute path of a binary. A script's interpreter is denied.
    pub fn new(program: impl AsRef<Path>) -> Self {
        Self {
            program: program.as_ref().into(),
            args: Vec::new(),
            env: BTreeMap::new(),
            current_dir: None,
            grants: Vec::new(),
            gpu: false,
            cpus: Vec::new(),
            inherited: Vec::new(),
            stdout: Stdio::inherit(),
            stderr: Stdio::inherit(),
        }
    }

    pub fn arg(&mut self, arg: impl AsRef<OsStr>) -> &mut Self {
        self.args([arg])
    }

    pub fn args(&mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.env.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Sets the working directory. This grants nothing in it.
    pub fn current_dir(&mut self, dir: impl AsRef<Path>) -> &mut Self {
        self.current_dir = Some(dir.as_ref().into());
        self
    }

    /// Lets the child read a file or a tree, and load shared libraries from it.
    pub fn read(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.grant(path.as_ref(), Access::Read)
    }

    /// Lets the child read and write a file, or also create and remove plain files and folders
    /// in a tree. It can make no links, which could send us elsewhere when we read its output.
    pub fn write(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.grant(path.as_ref(), Access::Write)
    }

    /// Lets the child open a device node to read and write, and use KVM's ioctls.
    pub fn device(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.grant(path.as_ref(), Access::Device)
    }

    /// Lets the child use this host's GPUs, and so reach their driver in the kernel.
    pub fn gpu(&mut self) -> &mut Self {
        self.gpu = true;
        self
    }

    /// Starts the child on these CPUs alone, by the system's numbers. With an empty list, and
    /// always on a Mac, it has all of ours.
    pub fn cpus(&mut self, cpus: &[usize]) -> &mut Self {
        self.cpus = cpus.into();
        self
    }

    /// Lets the child serve on Unix stream sockets that it binds in `dir`. It still cannot connect.
    pub fn listen_in(&mut self, dir: impl AsRef<Path>) -> &mut Self {
        self.grant(dir.as_ref(), Access::Listen)
    }

    /// Redirects stdout. Without this the child shares ours, which may be the user's terminal.
    pub fn stdout(&mut self, to: impl Into<Stdio>) -> &mut Self {
        self.stdout = to.into();
        self
    }

    /// Redirects stderr. Without this the child shares ours, which may be the user's terminal.
    pub fn stderr(&mut self, to: impl Into<Stdio>) -> &mut Self {
        self.stderr = to.into();
        self
    }

    /// Hands `fd` to the child, which finds it under the returned number; see
    /// [`take_inherited`](crate::take_inherited). Our copy closes on [`spawn`](Self::spawn).
    ///
    /// A socket must be a Unix stream or sequenced-packet one, or the spawn fails.
    pub fn inherit(&mut self, fd: OwnedFd) -> RawFd {
        let number = fd.as_raw_fd();
        self.inherited.push(fd);
        number
    }

    /// Starts the child, in a session of its own. It is killed when this process ends, however
    /// that happens.
    pub fn spawn(self) -> Result<Child, Error> {
        if !self.program.is_absolute() {
            return Err(Error::RelativeProgram(self.program));
        }
        self.inherited.iter().try_for_each(inherited::check)?;
        os::spawn(self)
    }

    pub(crate) fn has_grant(&self, access: Access) -> bool {
        self.grants.iter().any(|(_, granted)| *granted == access)
    }

    fn grant(&mut self, path: &Path, access: Access) -> &mut Self {
        self.grants.push((path.into(), access));
        self
    }
}
