//! A command's grants, as a sandbox profile.
//!
//! The profile's text is fixed. Every path is a parameter, so no file's name can become a rule.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::{Access as Permission, access};

use crate::command::Access;
use crate::{Command, Error};

/// Metal's folders in the user's cache. The compiler service cannot build a shader without them.
const METAL_CACHES: [&str; 3] = [
    "com.apple.metal",
    "com.apple.metalfe",
    "com.apple.gpuarchiver",
];

pub struct Profile {
    pub program: PathBuf,
    pub working_dir: PathBuf,
    pub text: String,
    /// The values of the parameters `PATH_0`, `PATH_1` and so on.
    pub paths: Vec<PathBuf>,
}

impl Profile {
    pub fn new(command: &Command, user_cache: Option<&Path>) -> Result<Self, Error> {
        let program = runnable(&command.program).map_err(|cause| Error::Start {
            program: command.program.clone(),
            cause,
        })?;
        let mut profile = Self {
            program,
            working_dir: match &command.current_dir {
                Some(dir) => canonical(dir)?,
                None => env::current_dir().unwrap_or_else(|_| "/".into()),
            },
            text: include_str!("base.sb").into(),
            paths: Vec::new(),
        };
        for (path, access) in &command.grants {
            let filter = profile.filter(canonical(path)?);
            profile.text += &rules(*access, &filter);
        }
        if command.has_grant(Access::Listen) {
            profile.text += "(allow system-socket (socket-domain AF_UNIX))\n";
        }
        if command.gpu {
            profile.allow_metal(user_cache);
        }
        Ok(profile)
    }

    /// The arguments of `sandbox-exec`, ending with the program's path.
    pub fn arguments(&self) -> Vec<OsString> {
        let fixed = [
            ("PROGRAM".into(), &self.program),
            ("WORKING_DIR".into(), &self.working_dir),
        ];
        let granted = (self.paths.iter().enumerate()).map(|(n, path)| (format!("PATH_{n}"), path));
        let mut arguments = vec!["-p".into(), (&self.text).into()];
        for (name, path) in fixed.into_iter().chain(granted) {
            let mut definition = OsString::from(name + "=");
            definition.push(path);
            arguments.extend(["-D".into(), definition]);
        }
        arguments.push((&self.program).into());
        arguments
    }

    fn allow_metal(&mut self, user_cache: Option<&Path>) {
        self.text += include_str!("metal.sb");
        let Some(user_cache) = user_cache else { return };
        for name in METAL_CACHES {
            let filter = self.filter(user_cache.join(name));
            self.text += &rules(Access::Write, &filter);
            // A sandbox extension gives the compiler service access to the folder.
            self.text += &format!("(allow file-issue-extension {filter})\n");
        }
    }

    /// A profile filter that matches `path` and everything under it.
    fn filter(&mut self, path: PathBuf) -> String {
        let number = self.paths.len();
        self.paths.push(path);
        format!("(subpath (param \"PATH_{number}\"))")
    }
}

fn rules(access: Access, filter: &str) -> String {
    let create =
        |kind| format!("(allow file-write-create (require-all {filter} (vnode-type {kind})))\n");
    match access {
        Access::Read => format!("(allow file-read* {filter})\n"),
        Access::Write => {
            let change = format!("(allow file-read* file-write-data file-write-unlink {filter})\n");
            change + &create("REGULAR-FILE") + &create("DIRECTORY")
        }
        Access::Device => format!("(allow file-read* file-write-data file-ioctl {filter})\n"),
        Access::Listen => {
            format!("(allow network-bind network-inbound {filter})\n") + &create("SOCKET")
        }
    }
}

/// The path with links resolved, which is how the sandbox sees it. `/tmp` and `/var` are links.
fn canonical(path: &Path) -> Result<PathBuf, Error> {
    path.canonicalize().map_err(|cause| Error::Path {
        path: path.into(),
        cause,
    })
}

/// Checks that the program can run. The launcher would start regardless, and only print the error.
fn runnable(program: &Path) -> io::Result<PathBuf> {
    access(program, Permission::EXEC_OK)?;
    program.canonicalize()
}
