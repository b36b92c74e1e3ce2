//! Lume's command line. Its HTTP server is not used: that has no authentication.

use std::fs::File;
use std::io::{Read, Seek};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::tool::Tool;
use serde::Deserialize;
use terminal::printable;

use crate::Error;
use crate::LumeError as Lume;
use crate::process::ProcessGroup;

const LUME: Tool = Tool {
    program: "lume",
    package: "lume",
    purpose: "run a macOS guest",
};

/// The deadline for a call. Where Lume cannot clone a disk, it copies the disk.
const DEADLINE: Duration = Duration::from_secs(15 * 60);
const POLL: Duration = Duration::from_millis(10);
/// The limit on a call's output, some of which is the guest's.
const MAX_OUTPUT_BYTES: u64 = 4 << 20;

/// One of Lume's VMs.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VmDetails {
    pub name: String,
    os: String,
    status: String,
    ip_address: Option<String>,
    ssh_available: Option<bool>,
}

impl VmDetails {
    /// Whether the VM counts as a running macOS guest. An installation runs a guest too.
    pub fn is_macos_guest(&self) -> bool {
        self.os.eq_ignore_ascii_case("macos") && matches!(&*self.status, "running" | "provisioning")
    }

    /// The guest's address, once SSH is up. A guest is "running" long before it has booted, and may
    /// have an address from an earlier run.
    pub fn address(&self) -> Option<IpAddr> {
        let address = self.ip_address.as_ref()?.parse().ok();
        address.filter(|_| self.ssh_available == Some(true))
    }
}

/// A process that is killed if it is dropped.
#[derive(Debug)]
pub struct KillOnDrop(pub Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}

#[derive(Clone, Debug)]
pub struct Cli {
    program: PathBuf,
    /// The process group whose stop cuts a call short.
    group: Arc<ProcessGroup>,
}

impl Cli {
    pub fn find() -> Result<Self, Lume> {
        Ok(Self {
            program: LUME.find().or(Err(Lume::Missing))?,
            group: Arc::default(),
        })
    }

    pub fn within(&self, group: &Arc<ProcessGroup>) -> Self {
        Self {
            program: self.program.clone(),
            group: Arc::clone(group),
        }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(arguments)
            .env("LUME_TELEMETRY_ENABLED", "false")
            .env("LUME_UPDATE_CHECK", "false")
            // Its other lines have the VNC password in them.
            .env("LUME_LOG_LEVEL", "error")
            .stdin(Stdio::null());
        command
    }

    /// Runs Lume, and returns its stdout, where log lines may come first.
    pub fn call(&self, arguments: &[&str]) -> Result<String, Error> {
        let (out, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let mut command = self.command(arguments);
        command.stdout(out.try_clone()?).stderr(errors.try_clone()?);
        let is_done = self.finish(command, DEADLINE)?;
        let (out, errors) = (text(out)?, text(errors)?);
        if is_done {
            return Ok(out);
        }
        // What a command says in the guest comes on stdout.
        Err(failure(arguments, &[&errors, &out]))
    }

    /// Runs a command that first checks whether the guest is up. It retries, as a slow check counts as a no.
    pub fn call_guest(&self, arguments: &[&str]) -> Result<String, Error> {
        const MISSES: [&str; 3] = [
            "is not running",
            "has no IP address",
            "SSH is not available",
        ];
        for _ in 0..3 {
            match self.call(arguments) {
                Err(Error::Lume(Lume::Failed { cause, .. }))
                    if MISSES.iter().any(|miss| cause.contains(miss)) =>
                {
                    std::thread::sleep(50 * POLL);
                }
                outcome => return outcome,
            }
        }
        self.call(arguments)
    }

    /// Runs a command with no deadline. The user sees its progress.
    pub fn call_with_progress(&self, arguments: &[&str]) -> Result<(), Error> {
        let errors = tempfile::tempfile()?;
        let mut command = self.command(arguments);
        command
            .env_remove("LUME_LOG_LEVEL")
            .stdout(std::io::stderr())
            .stderr(errors.try_clone()?);
        if self.finish(command, Duration::MAX)? {
            return Ok(());
        }
        Err(failure(arguments, &[&text(errors)?]))
    }

    /// Runs a command to its end, and returns whether it succeeded.
    fn finish(&self, command: Command, deadline: Duration) -> Result<bool, Error> {
        let mut child = KillOnDrop(jail::spawn_with_death_signal(command)?);
        let start = Instant::now();
        loop {
            if let Some(status) = child.0.try_wait()? {
                return Ok(status.success());
            }
            self.group.check()?;
            if start.elapsed() > deadline {
                let what = "Lume did not answer";
                return Err(Error::Deadline { what, deadline });
            }
            std::thread::sleep(POLL);
        }
    }

    pub fn version(&self) -> Result<String, Error> {
        Ok(last_line(&self.call(&["--version"])?).unwrap_or_default())
    }

    /// Whether Lume can turn VNC off. Releases up to 0.5.3 cannot, and have the same version number as
    /// some that can.
    pub fn can_disable_vnc(&self) -> Result<bool, Error> {
        let help = self.call(&["run", "--help"])?;
        Ok(help.split_whitespace().any(|word| word == "--vnc"))
    }

    pub fn list(&self) -> Result<Vec<VmDetails>, Error> {
        Ok(parse(&self.call(&["ls", "--format", "json"])?).ok_or(Lume::Unreadable("ls"))?)
    }

    pub fn has(&self, name: &str) -> Result<bool, Error> {
        Ok(self.list()?.iter().any(|vm| vm.name == name))
    }

    pub fn get(&self, name: &str) -> Result<VmDetails, Error> {
        let found = parse(&self.call(&["get", name, "--format", "json"])?);
        Ok((found.and_then(|mut list| list.pop())).ok_or(Lume::Unreadable("get"))?)
    }

    pub fn delete(&self, name: &str) -> Result<(), Error> {
        // Without the flag it asks, takes silence for a no, and succeeds.
        self.call(&["delete", name, "--force"]).map(drop)
    }
}

fn text(mut file: File) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(printable(&bytes))
}

/// The error of a failed call. It names only the subcommand, as a password may follow.
fn failure(arguments: &[&str], outputs: &[&str]) -> Error {
    // After a wrong call, the usage follows the error.
    let lines = outputs.iter().flat_map(|output| output.lines());
    let error = lines.filter_map(|line| line.strip_prefix("Error: ")).next();
    let cause = error.map(String::from);
    let cause = cause.or_else(|| outputs.iter().find_map(|output| last_line(output)));
    Error::Lume(Lume::Failed {
        command: arguments[0].into(),
        cause: format!("{:.500}", cause.as_deref().unwrap_or("it gave no reason")),
    })
}

fn last_line(text: &str) -> Option<String> {
    let mut lines = text.lines().map(str::trim);
    lines.rfind(|line| !line.is_empty()).map(Into::into)
}

/// Finds the JSON list in Lume's output. Log lines start with a bracket too.
fn parse(output: &str) -> Option<Vec<VmDetails>> {
    let starts = output.match_indices('[').map(|(at, _)| at);
    starts
        .filter(|&at| at == 0 || output[..at].ends_with('\n'))
        .find_map(|at| {
            Vec::deserialize(&mut serde_json::Deserializer::from_str(&output[at..])).ok()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_is_found_among_log_lines() {
        let log = "[2026-08-21T10:00:00Z] ERROR: No disk size shares=[]\n";
        let vm = r#"{"name": "a", "os": "macOS", "status": "running", "ipAddress": "192.168.64.2""#;
        let booting = parse(&format!(
            "{log}[\n{vm}, \"sshAvailable\": false}}\n]\n{log}"
        ))
        .unwrap();
        assert!(booting[0].is_macos_guest() && booting[0].address().is_none());
        let up = parse(&format!("[{vm}, \"sshAvailable\": true}}]")).unwrap();
        assert_eq!(up[0].address(), Some([192, 168, 64, 2].into()));
        assert!(parse(&format!("{log}[\n\n]\n")).unwrap().is_empty());
        assert!(parse(log).is_none());
    }
}
