//! The guest's init and driver. The binary carries them as static libraries, and they are linked
//! only here, so that `cargo build` needs no linker for Linux.

use std::fs;
use std::path::Path;

use files::At;
use wire::boot;

use super::Toolchain;
use crate::Error;
use crate::rootfs::RootFs;

/// The two static libraries. Both are empty if rustc had no standard library for the guest.
pub const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/arm64-nearmetal-init.a"));
pub const DRIVER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/arm64-nearmetal-driver.a"));

pub fn check() -> Result<(), Error> {
    if [INIT, DRIVER].iter().any(|archive| archive.is_empty()) {
        return Err(Error::NoGuestPrograms);
    }
    Ok(())
}

pub fn link(toolchain: &Toolchain, scratch: &Path) -> Result<RootFs, Error> {
    // Each library was optimised as a whole, so one of its symbols brings in all the others.
    let programs: [(&str, &[u8], &[&str]); 2] = [
        ("/init", INIT, &["-Wl,--defsym=main=nearmetal_init"]),
        (
            boot::DRIVER,
            DRIVER,
            &["-shared", "-Wl,--undefined=ggml_backend_init"],
        ),
    ];
    let (archive, out) = (scratch.join("program.a"), scratch.join("program"));
    let mut rootfs = RootFs::new();
    for (path, bytes, flags) in programs {
        fs::write(&archive, bytes).at("write", &archive)?;
        toolchain.link(&archive, flags, &out)?;
        rootfs.insert(path.into(), fs::read(&out).at("read", &out)?);
    }
    files::remove(&archive)?;
    files::remove(&out)?;
    Ok(rootfs)
}
