//! One macOS guest: its boot, its snapshots and its end.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cli::{Cli, KillOnDrop};
use super::disks::{DiskLock, Disks};
use super::login::{Login, explain};
use super::metal::GpuLevel;
use super::relay::Relay;
use super::share::{IN_GUEST, LOG, PORT, SCRIPT, SharedFolder};
use crate::LumeError as Lume;
use crate::drivers::Guest;
use crate::process::ProcessGroup;
use crate::server::{START_TIMEOUT, Server};
use crate::{Error, SaveOptions, Saved};

const BOOT_DEADLINE: Duration = Duration::from_secs(5 * 60);
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(2 * 60);
/// How long a step is retried. SSH listens a little before it lets anyone in, and the shared folder is
/// mounted later still.
const RETRY_DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);

/// The role of `lume run`, which lives as long as the guest.
const GUEST: &str = "guest";
const SERVER: &str = "server";

/// A macOS guest. Dropping it deletes its disk, so its processes must have gone.
#[derive(Debug)]
pub struct MacGuest {
    pub group: Arc<ProcessGroup>,
    pub server: Server,
    pub lume: Cli,
    pub disks: Disks,
    pub disk: DiskLock,
    pub share: SharedFolder,
    pub has_vnc: bool,
    /// Whether its disk has our password.
    pub is_secured: bool,
    pub relay: Option<Relay>,
}

impl MacGuest {
    /// Boots the guest, and returns when its server answers.
    pub fn boot(&mut self) -> Result<GpuLevel, Error> {
        let group = &self.group;
        let (lume, name) = (self.lume.within(group), &self.disk.name);
        // Not `--detach`: that succeeds whether or not the guest starts, and would outlive us.
        let mut run = lume.command(&["run", name, "--no-display", "--network", "nat"]);
        run.arg("--shared-dir").arg(&self.share.argument);
        if !self.has_vnc {
            run.args(["--vnc", "disabled"]);
        }
        group.spawn_trusted(GUEST, run)?;
        let what = "the guest got no address (see /var/db/dhcpd_leases) or did not offer SSH";
        let address = wait(group, what, BOOT_DEADLINE, || Ok(lume.get(name)?.address()))?;

        let login = Login {
            lume: &lume,
            name,
            password: &self.disks.password,
        };
        if self.is_secured {
            retry(group, || login.run("true").map_err(explain(Lume::Login)))?;
        } else {
            retry(group, || login.secure())?;
            self.is_secured = true;
        }
        let look = format!("cd {IN_GUEST} && cat {SCRIPT} >/dev/null");
        retry(group, || {
            login.run(&look).map_err(explain(Lume::SharedFolder))
        })?;

        // In the session's foreground, so that its end is seen at once. launchd's jobs may not read
        // a shared folder.
        let serve = format!("cd {IN_GUEST} && /bin/sh {SCRIPT} {address}");
        group.spawn_trusted(SERVER, login.command(&serve))?;
        let server = (address, PORT).into();
        self.relay = Some(Relay::start(self.server.socket(), server, &self.share.key)?);
        let mut is_explained = false;
        wait(group, "llama-server did not come up", START_TIMEOUT, || {
            let is_up = self.server.is_up();
            is_explained = is_explained || (!is_up && warn_if_unreachable(group, address));
            Ok(is_up.then_some(()))
        })?;
        // Lume can hang on more than a pipe holds. With no log, the verdict is "unknown".
        let log = login
            .run(&format!("head -c 60000 {LOG}"))
            .unwrap_or_default();
        group.log.drain(SERVER, log.as_bytes());
        Ok(GpuLevel::from_log(&log))
    }

    /// Clones the disk. Lume clones only a guest that is off, so this shuts it down and boots it again.
    /// The outer error is the guest's end, and the inner error is only the clone's failure.
    fn copy(&mut self) -> Result<Result<DiskLock, Error>, Error> {
        let group = &Arc::clone(&self.group);
        let (lume, name) = (self.lume.within(group), self.disk.name.clone());
        group.log.note("It shuts down for a snapshot of its disk");
        self.relay = None;
        let own = |(role, child)| (role, KillOnDrop(child));
        let mut processes: Vec<_> = group.release().into_iter().map(own).collect();
        lume.call_guest(&["shutdown", &name, "--password", &self.disks.password])?;
        for (_, run) in processes.iter_mut().filter(|(role, _)| *role == GUEST) {
            let what = "the guest did not shut down";
            wait(group, what, SHUTDOWN_DEADLINE, || Ok(run.0.try_wait()?))?;
        }
        drop(processes);
        // A full disk costs the snapshot, but not the VM.
        let copy = (self.disks.keep())
            .and_then(|copy| lume.call(&["clone", &name, &copy.name]).map(|_| copy));
        // Nor does a failed boot cost the snapshot.
        if let Err(error) = self.boot() {
            group.fail(format!("it did not boot after a snapshot: {error}"));
        }
        Ok(copy)
    }
}

impl Guest for MacGuest {
    fn save(&mut self, _: SaveOptions) -> Result<Saved, Error> {
        let copy = self.copy();
        if let Err(error) = &copy {
            self.group
                .fail(format!("it failed during a snapshot: {error}"));
        }
        copy?.map(Saved::Disk)
    }
}

impl Drop for MacGuest {
    fn drop(&mut self) {
        // If this fails, the next start or `prune` sweeps it.
        drop(self.lume.delete(&self.disk.name));
    }
}

fn wait<T>(
    group: &ProcessGroup,
    what: &'static str,
    deadline: Duration,
    mut look: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    let start = Instant::now();
    loop {
        if let Some(found) = look()? {
            return Ok(found);
        }
        // A long wait is not worth as many processes a second as a short one.
        group.wait((start.elapsed() / 20).clamp(POLL, 10 * POLL))?;
        if start.elapsed() > deadline {
            return Err(Error::Deadline { what, deadline });
        }
    }
}

/// Retries a step that a guest that has only just booted may fail at.
fn retry<T>(
    group: &ProcessGroup,
    mut attempt: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    let start = Instant::now();
    loop {
        let error = match attempt() {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        // If the guest has ended, that is the better explanation.
        group.wait(5 * POLL)?;
        let may_pass = match &error {
            Error::Lume(Lume::Login(cause)) => !cause.contains("Permission denied"),
            Error::Lume(Lume::SharedFolder(_)) => true,
            _ => false,
        };
        if !may_pass || start.elapsed() > RETRY_DEADLINE {
            return Err(error);
        }
    }
}

/// Warns if macOS denies this program the local network. Lume's own SSH then still gets through.
fn warn_if_unreachable(group: &ProcessGroup, address: IpAddr) -> bool {
    let tried = TcpStream::connect_timeout(&SocketAddr::new(address, PORT), 10 * POLL);
    let is_denied = tried.is_err_and(|error| error.kind() == ErrorKind::HostUnreachable);
    if is_denied {
        group.log.warn(format_args!(
            "there is no route to the guest at {address}; allow this program or its terminal in System Settings, Privacy & Security, Local Network"
        ));
    }
    is_denied
}
