//! What this Mac can enforce, found by trying.

use std::io;
use std::path::Path;
use std::process::{self, Output, Stdio};
use std::sync::LazyLock;

use crate::{Command, Protection};

/// The launcher, by its full path, which the system keeps from being replaced.
const LAUNCHER: &str = "/usr/bin/sandbox-exec";
const TRUE: &str = "/usr/bin/true";

/// The launcher, or why it confines nothing here. For example, sandboxes do not nest.
pub(super) fn launcher() -> Result<&'static Path, &'static str> {
    static TRIAL: LazyLock<Result<(), String>> = LazyLock::new(|| {
        let mut launcher = process::Command::new(LAUNCHER);
        launcher.args(["-p", "(version 1) (allow default)", TRUE]);
        check_output(launcher.env_clear().output())
    });
    TRIAL
        .as_ref()
        .map(|()| Path::new(LAUNCHER))
        .map_err(|cause| &**cause)
}

/// Whether a program runs under a profile that has every kind of rule.
fn try_profile() -> Result<(), &'static str> {
    static TRIAL: LazyLock<Result<(), String>> = LazyLock::new(|| {
        let mut command = Command::new(TRUE);
        command.read("/var/empty").write("/var/empty");
        command.listen_in("/var/empty").device("/dev/null").gpu();
        command.stderr(Stdio::piped());
        let child = command.spawn().map_err(|error| error.to_string())?;
        check_output(child.wait_with_output())
    });
    TRIAL.as_ref().copied().map_err(|cause| &**cause)
}

fn check_output(output: io::Result<Output>) -> Result<(), String> {
    let output = output.map_err(|error| format!("{LAUNCHER}: {error}"))?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(()),
        "" => Err(format!("{TRUE} ended with {}", output.status)),
        words => Err(words.into()),
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Support {
    Sandbox,
    /// Children start unconfined.
    NoSandbox(&'static str),
    /// Children do not start.
    Refused(&'static str),
}

impl Support {
    pub fn probe() -> Self {
        match launcher() {
            Ok(_) => try_profile().map_or_else(Self::Refused, |()| Self::Sandbox),
            Err(cause) => Self::NoSandbox(cause),
        }
    }

    pub fn report(&self) -> Vec<Protection> {
        let gives = "each process opens only its own files; no network, no other programs";
        vec![Protection {
            name: "sandbox",
            active: matches!(self, Self::Sandbox),
            detail: self.missing().pop().unwrap_or_else(|| gives.into()),
        }]
    }

    pub fn missing(&self) -> Vec<String> {
        match self {
            Self::Sandbox => Vec::new(),
            Self::NoSandbox(cause) => vec![format!(
                "Jailed processes can read and write all of your files, use the network and run \
                 programs, because macOS will not sandbox them: {cause}. Start nearmetal from a \
                 program that is not in a sandbox itself, such as Terminal."
            )],
            Self::Refused(cause) => vec![format!(
                "Jailed processes will not start, because this macOS runs nothing under our \
                 sandbox profile: {cause}. Please report that, with the output of `sw_vers`."
            )],
        }
    }
}
