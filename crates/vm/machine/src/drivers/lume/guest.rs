//! One macOS guest: its boot, its snapshots and its end.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use super::Error as Lume;
use super::cli::{Cli, Owned};
use super::disks::{Claim, Disks};
use super::login::{Login, explain};
use super::metal::Gpu;
use super::relay::Relay;
use super::share::{IN_GUEST, LOG, PORT, SCRIPT, Share};
use crate::group::Stop;
use crate::supervisor::START_DEADLINE;
use crate::{Error, Vm, server};

const BOOT_DEADLINE: Duration = Duration::from_secs(5 * 60);
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(2 * 60);
/// SSH listens a little before it lets anyone in, and the shared folder is mounted later still.
const SETTLE_DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);

/// The role of `lume run`, which lives as long as the guest.
const GUEST: &str = "guest";
const SERVER: &str = "server";

/// Dropping it deletes its disk, so its processes must have gone.
#[derive(Debug)]
pub struct Guest {
    pub(super) lume: Cli,
    pub(super) disks: Disks,
    pub(super) disk: Claim,
    pub(super) share: Share,
    pub(super) has_vnc: bool,
    /// Its disk has our password.
    pub(super) is_secured: bool,
    pub(super) relay: Option<Relay>,
}

impl Guest {
    /// Returns when its server answers.
    pub(super) fn boot(&mut self, vm: &Vm) -> Result<Gpu, Error> {
        let (lume, name) = (self.lume.within(&vm.group), &self.disk.name);
        // Not `--detach`: that succeeds whether or not the guest starts, and would outlive us.
        let mut run = lume.command(&["run", name, "--no-display", "--network", "nat"]);
        run.arg("--shared-dir").arg(&self.share.argument);
        if !self.has_vnc {
            run.args(["--vnc", "disabled"]);
        }
        vm.group.spawn_trusted(GUEST, run)?;
        let what = "the guest got no address (see /var/db/dhcpd_leases) or did not offer SSH";
        let address = wait(vm, what, BOOT_DEADLINE, || Ok(lume.get(name)?.address()))?;

        let login = Login {
            lume: &lume,
            name,
            password: &self.disks.password,
        };
        if self.is_secured {
            settle(vm, || login.run("true").map_err(explain(Lume::Login)))?;
        } else {
            settle(vm, || login.secure())?;
            self.is_secured = true;
        }
        let look = format!("cd {IN_GUEST} && cat {SCRIPT} >/dev/null");
        settle(vm, || login.run(&look).map_err(explain(Lume::Share)))?;

        // In the session's foreground, so that its end is seen at once. launchd's jobs may not read
        // a shared folder.
        let serve = format!("cd {IN_GUEST} && /bin/sh {SCRIPT} {address}");
        vm.group.spawn_trusted(SERVER, login.command(&serve))?;
        let socket = vm.place.get().ok_or(Error::Stopped)?.socket.as_ref();
        self.relay = Some(Relay::start(
            socket,
            (address, PORT).into(),
            &self.share.key,
        )?);
        let mut is_explained = false;
        wait(vm, "llama-server did not come up", START_DEADLINE, || {
            let is_up = server::is_up(socket);
            is_explained = is_explained || (!is_up && warn_if_unreachable(vm, address));
            Ok(is_up.then_some(()))
        })?;
        // Lume can hang on more than a pipe holds. With no log, the verdict is "unknown".
        let log = login
            .run(&format!("head -c 60000 {LOG}"))
            .unwrap_or_default();
        vm.log().drain(SERVER, log.as_bytes());
        Ok(Gpu::from_log(&log))
    }

    /// Lume clones only a guest that is off, so this one is shut down and booted again.
    fn copy(&mut self, vm: &Vm) -> Result<Result<Claim, Error>, Error> {
        let (lume, name) = (self.lume.within(&vm.group), self.disk.name.clone());
        vm.note("It shuts down for a snapshot of its disk");
        self.relay = None;
        let own = |(role, child)| (role, Owned(child));
        let mut processes: Vec<_> = vm.group.release().into_iter().map(own).collect();
        lume.call_guest(&["shutdown", &name, "--password", &self.disks.password])?;
        for (_, run) in processes.iter_mut().filter(|(role, _)| *role == GUEST) {
            wait(vm, "the guest did not shut down", SHUTDOWN_DEADLINE, || {
                Ok(run.0.try_wait()?)
            })?;
        }
        drop(processes);
        // A full disk costs the snapshot, but not the VM.
        let copy = (self.disks.keep())
            .and_then(|copy| lume.call(&["clone", &name, &copy.name]).map(|_| copy));
        // Nor does a failed boot cost the snapshot.
        if let Err(error) = self.boot(vm) {
            (vm.group).stop(Stop::Fault(format!(
                "it did not boot after a snapshot: {error}"
            )));
        }
        Ok(copy)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // If this fails, the next start or `prune` sweeps it.
        drop(self.lume.delete(&self.disk.name));
    }
}

/// Lets the requests in a ready VM finish, and holds new ones back until its disk has been cloned
/// and it serves again. `None` if it is no macOS guest.
pub fn copy_disk(vm: &Vm) -> Result<Option<Claim>, Error> {
    let is_mac = vm.mac().is_some();
    let Some(admission) = vm.admission.get().filter(|_| is_mac) else {
        return Ok(None);
    };
    let _pause = admission.pause();
    let copied = vm.mac().as_mut().ok_or(Error::Stopped)?.copy(vm);
    let copy = copied.inspect_err(|error| {
        (vm.group).stop(Stop::Fault(format!("it failed during a snapshot: {error}")));
    })?;
    copy.map(Some)
}

fn wait<T>(
    vm: &Vm,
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
        vm.group
            .watch((start.elapsed() / 20).clamp(POLL, 10 * POLL))?;
        if start.elapsed() > deadline {
            return Err(Error::Deadline { what, deadline });
        }
    }
}

/// Tries again what a guest that has only just booted may fail at.
fn settle<T>(vm: &Vm, mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let start = Instant::now();
    loop {
        let error = match attempt() {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        // If the guest has ended, that is the better explanation.
        vm.group.watch(5 * POLL)?;
        let may_pass = match &error {
            Error::Lume(Lume::Login(cause)) => !cause.contains("Permission denied"),
            Error::Lume(Lume::Share(_)) => true,
            _ => false,
        };
        if !may_pass || start.elapsed() > SETTLE_DEADLINE {
            return Err(error);
        }
    }
}

/// That is how macOS denies a program the local network, while Lume's own SSH still gets through.
fn warn_if_unreachable(vm: &Vm, address: IpAddr) -> bool {
    let tried = TcpStream::connect_timeout(&SocketAddr::new(address, PORT), 10 * POLL);
    let is_denied = tried.is_err_and(|error| error.kind() == ErrorKind::HostUnreachable);
    if is_denied {
        vm.warn(format_args!(
            "there is no route to the guest at {address}; allow this program or its terminal in System Settings, Privacy & Security, Local Network"
        ));
    }
    is_denied
}
