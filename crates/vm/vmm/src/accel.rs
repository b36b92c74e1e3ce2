//! The host's hypervisor where it really works, and emulation otherwise.
//!
//! On some hosts `/dev/kvm` opens and then hangs the guest. So a hypervisor is tried only on
//! evidence, and kept only if the guest's init answers before a deadline.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::time::Duration;

use engine::Arch;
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

pub(crate) const KVM_DEVICE: &str = "/dev/kvm";

/// This host's hypervisor, and what people call it.
pub const HYPERVISOR: (Accel, &str) = if cfg!(target_os = "macos") {
    (Accel::Hvf, "Hypervisor.framework")
} else {
    (Accel::Kvm, "KVM")
};

/// The deadline for a boot. A guest under a hypervisor reaches init in about a second.
const DEADLINE: Duration = Duration::from_secs(10);
const EMULATED_DEADLINE: Duration = Duration::from_secs(120);

/// Whether the hypervisor is worth trying for such a guest, and if not, why not.
pub fn availability(arch: Arch) -> Result<(), String> {
    if arch != Arch::HOST {
        return Err(format!("it is {arch} and this host is {}", Arch::HOST));
    }
    let open = || File::options().read(true).write(true).open(KVM_DEVICE);
    diagnose(platform::can_virtualise(), || match HYPERVISOR.0 {
        Accel::Kvm => open().map(drop),
        _ => Ok(()),
    })
}

fn diagnose(cpu: Result<(), &str>, open: impl FnOnce() -> io::Result<()>) -> Result<(), String> {
    cpu?;
    open().map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => format!("there is no {KVM_DEVICE}; load the kvm_intel or kvm_amd module, or pass the device into this container"),
        ErrorKind::PermissionDenied => format!("you may not open {KVM_DEVICE}; join the kvm group (sudo usermod -aG kvm $USER) and log in again"),
        _ => format!("{KVM_DEVICE} does not open: {cause}"),
    })
}

/// Boots on the hypervisor, or else emulated. `boot` starts a guest and waits for its init, no longer
/// than the deadline that it is given.
pub(crate) fn boot_with_best<T>(
    availability: Result<(), String>,
    log: &Log,
    mut boot: impl FnMut(Accel, Duration) -> Result<T, Error>,
) -> Result<(Accel, T), Error> {
    let (hypervisor, name) = HYPERVISOR;
    let reason = match availability.map(|()| boot(hypervisor, DEADLINE)) {
        Ok(Ok(booted)) => {
            log.announce(format_args!("The guest runs on {name}"));
            return Ok((hypervisor, booted));
        }
        Ok(Err(Error::Stopped)) => return Err(Error::Stopped),
        Ok(Err(error)) => format!("{name} was tried, and {error}"),
        Err(reason) => reason,
    };
    log.announce(format_args!(
        "The guest's CPU is emulated, because {reason}. The model still runs on the real one"
    ));
    Ok((Accel::Emulated, boot(Accel::Emulated, EMULATED_DEADLINE)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gap_in_the_evidence_is_named() {
        assert_eq!(diagnose(Ok(()), || Ok(())), Ok(()));
        assert_eq!(diagnose(Err("no"), || panic!("opened")), Err("no".into()));
        assert!(
            diagnose(Ok(()), || Err(ErrorKind::NotFound.into()))
                .unwrap_err()
                .contains("there is no /dev/kvm")
        );
        assert!(
            diagnose(Ok(()), || Err(ErrorKind::PermissionDenied.into()))
                .unwrap_err()
                .contains("kvm group")
        );
    }

    #[test]
    fn the_hypervisor_is_kept_only_if_the_guest_answers() {
        let log = Log::default();
        assert_eq!(
            boot_with_best(Ok(()), &log, |_, _| Ok(())).unwrap().0,
            HYPERVISOR.0
        );
        let hangs = |accel, deadline| match accel {
            Accel::Kvm | Accel::Hvf => Err(Error::Deadline {
                what: "it hung",
                deadline,
            }),
            _ => Ok(()),
        };
        assert_eq!(
            boot_with_best(Ok(()), &log, hangs).unwrap().0,
            Accel::Emulated
        );
        assert!(
            log.since(0)
                .0
                .contains(" was tried, and it hung within 10 s")
        );
    }
}
