//! The host's hypervisor where it really works, and emulation otherwise.
//!
//! On some hosts `/dev/kvm` opens and then hangs the guest. So a hypervisor is tried only on
//! evidence, and kept only if the guest's init answers before a deadline.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use engine::{Arch, Cache};
use serde::{Deserialize, Serialize};

use crate::{Error, Log};

/// The accelerator that runs the guest's CPU.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase", const_into_str)]
#[serde(rename_all = "lowercase")]
pub enum Accel {
    Kvm,
    /// Hypervisor.framework, under QEMU.
    Hvf,
    /// Virtualization.framework, under Lume.
    Vz,
    Emulated,
    #[default]
    None,
}

pub const KVM_DEVICE: &str = "/dev/kvm";
pub const JOIN_KVM_GROUP: &str = r#"sudo usermod -aG kvm "$USER""#;

/// This host's hypervisor, and what people call it.
pub const HYPERVISOR: (Accel, &str) = if cfg!(target_os = "macos") {
    (Accel::Hvf, "Hypervisor.framework")
} else {
    (Accel::Kvm, "KVM")
};

/// The deadline for a boot. A guest under a hypervisor reaches init in about a second, but takes many
/// times that on a busy host that is itself a VM.
const DEADLINE: Duration = Duration::from_secs(60);
const EMULATED_DEADLINE: Duration = Duration::from_secs(120);
/// How long a hypervisor that has failed is not tried again, since each try may take [`DEADLINE`].
const BACK_OFF: Duration = Duration::from_secs(3600);

/// Why the hypervisor cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Obstacle {
    reason: String,
    /// The command that removes the obstacle, if there is one.
    pub fix: Option<String>,
}

impl Obstacle {
    fn lasting(reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { reason, fix: None }
    }

    fn fixable(cause: &str, fix: &str, and_then: &str) -> Self {
        Self {
            reason: format!("{cause}; run `{fix}`, {and_then}"),
            fix: Some(fix.into()),
        }
    }
}

/// Whether the hypervisor is worth trying for such a guest, and if not, why not.
pub fn availability(cache: &Cache, arch: Arch) -> Result<(), Obstacle> {
    access(arch)?;
    recent_failure(cache).map_or(Ok(()), Err)
}

/// Whether this process may use the hypervisor for such a guest.
pub fn access(arch: Arch) -> Result<(), Obstacle> {
    if arch != Arch::HOST {
        let reason = format!("it is {arch} and this host is {}", Arch::HOST);
        return Err(Obstacle::lasting(reason));
    }
    platform::can_virtualise().map_err(Obstacle::lasting)?;
    if HYPERVISOR.0 != Accel::Kvm {
        return Ok(());
    }
    open_kvm().map(drop).map_err(|cause| {
        let mode = fs::metadata(KVM_DEVICE).map_or(0, |device| device.mode());
        diagnose(&cause, mode, &engine::cpu_flags())
    })
}

/// Opens the device. At boot, a service can start before udev has loaded KVM and given the device its group.
fn open_kvm() -> io::Result<File> {
    /// This file exists while udev has work to do.
    const UDEV_QUEUE: &str = "/run/udev/queue";
    static LIMIT: LazyLock<Instant> = LazyLock::new(|| Instant::now() + Duration::from_secs(30));
    loop {
        let is_udev_busy = Path::new(UDEV_QUEUE).exists() && Instant::now() < *LIMIT;
        match File::options().read(true).write(true).open(KVM_DEVICE) {
            Err(_) if is_udev_busy => std::thread::sleep(Duration::from_millis(100)),
            outcome => return outcome,
        }
    }
}

fn diagnose(cause: &io::Error, mode: u32, cpu_flags: &str) -> Obstacle {
    const GROUP_MAY_USE: u32 = 0o060;
    let module = cpu_flags.split_whitespace().find_map(|flag| match flag {
        "vmx" => Some("kvm_intel"),
        "svm" => Some("kvm_amd"),
        _ => None,
    });
    match (cause.kind(), module) {
        (ErrorKind::NotFound, Some(module)) => Obstacle::fixable(
            "there is no /dev/kvm",
            &format!("sudo modprobe {module}"),
            "or pass the device into this container",
        ),
        (ErrorKind::NotFound, None) => Obstacle::lasting("there is no /dev/kvm"),
        // WSL without systemd has no udev to give the device its group.
        (ErrorKind::PermissionDenied, _) if mode & GROUP_MAY_USE != GROUP_MAY_USE => {
            Obstacle::fixable(
                "only root may open /dev/kvm",
                "sudo chgrp kvm /dev/kvm && sudo chmod g+rw /dev/kvm",
                "and join that group",
            )
        }
        (ErrorKind::PermissionDenied, _) => Obstacle::fixable(
            "you may not open /dev/kvm",
            JOIN_KVM_GROUP,
            &format!("and log in again. {}", service_remedy()),
        ),
        _ => Obstacle::lasting(format!("/dev/kvm does not open: {cause}")),
    }
}

/// What a user who has joined the kvm group must still do. The user's systemd may outlast every login.
pub fn service_remedy() -> String {
    let user = rustix::process::getuid().as_raw();
    format!(
        "A service gets a new group only after a reboot or `sudo systemctl restart user@{user}`, \
         which also ends a desktop session"
    )
}

fn failure_file(cache: &Cache) -> PathBuf {
    cache.path("hypervisor-failure")
}

/// Whether the latest boot on the hypervisor has failed, however long ago.
pub(crate) fn has_failed(cache: &Cache) -> bool {
    failure_file(cache).exists()
}

fn recent_failure(cache: &Cache) -> Option<Obstacle> {
    let file = failure_file(cache);
    let age = file.metadata().ok()?.modified().ok()?.elapsed().ok()?;
    let failure = fs::read_to_string(&file).ok().filter(|_| age < BACK_OFF)?;
    let fix = format!("rm {}", shlex::try_quote(file.to_str()?).ok()?);
    Some(Obstacle {
        reason: format!("{failure}; it is tried again after an hour, or after `{fix}`"),
        fix: Some(fix),
    })
}

/// Tells the user that a guest is emulated. It is a warning if they can change that.
pub(crate) fn report_emulation(obstacle: &Obstacle, log: &Log) {
    let text = format!(
        "The guest's CPU is emulated, because {obstacle}. The model still runs on the real one"
    );
    match obstacle.fix {
        Some(_) => log.warn(text),
        None => log.announce(text),
    }
}

/// Boots on the hypervisor, or else emulated. `boot` starts a guest and waits for its init, no longer
/// than the deadline that it is given.
pub(crate) fn boot_with_best<T>(
    cache: &Cache,
    availability: Result<(), Obstacle>,
    log: &Log,
    mut boot: impl FnMut(Accel, Duration) -> Result<T, Error>,
) -> Result<T, Error> {
    let (hypervisor, name) = HYPERVISOR;
    if let Err(obstacle) = availability {
        report_emulation(&obstacle, log);
        return boot(Accel::Emulated, EMULATED_DEADLINE);
    }
    let failure = match boot(hypervisor, DEADLINE) {
        Ok(booted) => {
            drop(fs::remove_file(failure_file(cache)));
            log.announce(format_args!("The guest runs on {name}"));
            return Ok(booted);
        }
        Err(Error::Stopped) => return Err(Error::Stopped),
        Err(error) => format!("{name} was tried, and {error}"),
    };
    // The hypervisor is to blame only if the same guest boots without it.
    let booted = boot(Accel::Emulated, EMULATED_DEADLINE)?;
    drop(files::write_atomic(failure_file(cache), &failure));
    let obstacle = recent_failure(cache).unwrap_or(Obstacle::lasting(failure));
    report_emulation(&obstacle, log);
    Ok(booted)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn each_obstacle_has_its_own_fix() {
        let fix = |kind: ErrorKind, mode, flags| diagnose(&kind.into(), mode, flags).fix;
        let absent = |flags| fix(ErrorKind::NotFound, 0, flags);
        assert_eq!(absent("fpu svm").unwrap(), "sudo modprobe kvm_amd");
        assert_eq!(absent("vmx").unwrap(), "sudo modprobe kvm_intel");
        assert_eq!(absent("asimd svm_lock"), None);
        let denied = |mode| fix(ErrorKind::PermissionDenied, mode, "vmx").unwrap();
        assert!(denied(0o660).contains("usermod") && denied(0o600).contains("chgrp"));
    }

    fn hang(deadline: Duration) -> Error {
        let what = "it hung";
        Error::Deadline { what, deadline }
    }

    #[test]
    fn a_hypervisor_that_hangs_is_left_alone_for_a_while() {
        let (log, root) = (Log::default(), tempfile::tempdir().unwrap());
        let cache = Cache::new(root.path().into());
        let booted = boot_with_best(&cache, Ok(()), &log, |accel, _| Ok(accel));
        assert_eq!(
            (booted.unwrap(), recent_failure(&cache)),
            (HYPERVISOR.0, None)
        );

        let booted = boot_with_best(&cache, Ok(()), &log, |accel, deadline| match accel {
            Accel::Emulated => Ok(accel),
            _ => Err(hang(deadline)),
        });
        assert_eq!(booted.unwrap(), Accel::Emulated);
        assert!(log.warnings()[0].contains(" was tried, and it hung within 60 s"));
        assert!(recent_failure(&cache).is_some());

        let file = File::open(failure_file(&cache)).unwrap();
        file.set_modified(SystemTime::now() - BACK_OFF).unwrap();
        assert_eq!((recent_failure(&cache), has_failed(&cache)), (None, true));
        boot_with_best(&cache, Ok(()), &log, |_, _| Ok(())).unwrap();
        assert!(!has_failed(&cache));
    }

    #[test]
    fn the_hypervisor_is_not_blamed_for_a_guest_that_never_boots() {
        let (log, root) = (Log::default(), tempfile::tempdir().unwrap());
        let cache = Cache::new(root.path().into());
        let booted = boot_with_best::<()>(&cache, Ok(()), &log, |_, deadline| Err(hang(deadline)));
        assert!(booted.is_err() && recent_failure(&cache).is_none());
        assert!(!log.since(0).0.contains(HYPERVISOR.1));
    }
}
