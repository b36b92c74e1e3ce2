//! The service under the user's own systemd.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail};
use vmm::accel;

use crate::call;

pub const SERVICE: &str = "nearmetal.service";
const LOG: &str = "journalctl --user --unit nearmetal";

pub fn start() -> Result<()> {
    call(&["systemctl", "--user", "daemon-reload"])?;
    call(&["systemctl", "--user", "enable", SERVICE])?;
    call(&["systemctl", "--user", "restart", SERVICE])?;
    if let Err(cause) = call(&["loginctl", "enable-linger"]) {
        tracing::warn!(
            r#"it runs only while you are logged in, as {cause}; to have it start at boot, run `sudo loginctl enable-linger "$USER"`"#
        );
    }
    // A restart succeeds before the program has looked at its port or its targets.
    std::thread::sleep(std::time::Duration::from_secs(2));
    if call(&["systemctl", "--user", "is-active", SERVICE]).is_err() {
        bail!("the gateway has ended at once; `{LOG}` says why");
    }
    if lacks_kvm_group() == Some(true) {
        tracing::warn!(
            "the service is not in the kvm group, so its guests may be emulated; if you have not joined that, run `{}`. {}",
            accel::JOIN_KVM_GROUP,
            accel::service_remedy()
        );
    }
    tracing::info!("Started. Its log: {LOG}");
    Ok(())
}

pub fn stop() -> Result<()> {
    call(&["systemctl", "--user", "disable", "--now", SERVICE]).map(drop)
}

/// Whether KVM is for a group that the service is not in. A desktop lends the device to whoever is logged
/// in, so that we can open it says nothing about the next boot.
fn lacks_kvm_group() -> Option<bool> {
    const ANYONE_MAY_USE: u32 = 0o006;
    let device = fs::metadata(accel::KVM_DEVICE).ok()?;
    let is_ours = device.uid() == rustix::process::getuid().as_raw();
    if is_ours || device.mode() & ANYONE_MAY_USE == ANYONE_MAY_USE {
        return Some(false);
    }
    let groups = call(&["systemd-run", "--user", "--quiet", "--pipe", "id", "-G"]).ok()?;
    let is_member = groups
        .split_whitespace()
        .any(|it| it.parse() == Ok(device.gid()));
    Some(!is_member)
}
