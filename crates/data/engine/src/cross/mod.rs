//! Makes an arm64 guest's files on any host, from downloads that are pinned by their hashes.

pub mod package;
pub mod programs;
mod server;
mod toolchain;

use std::fs;
use std::path::{Path, PathBuf};

use files::At;
use ggml_sys::COMMIT;
use wire::boot;

use crate::rootfs::{RootFs, guest_mapping};
use crate::{Cache, CacheKey, Error, SERVER, cache};
use toolchain::Toolchain;

/// The build's revision. Raise it when a pin or option changes, so older builds are not reused.
const REVISION: u32 = 1;

/// A cache entry beside the engine's source, so that both are pruned together.
fn entry(cache: &Cache, name: &str) -> PathBuf {
    cache.path(format!("work/{COMMIT}/arm64-r{REVISION}/{name}"))
}

/// The cache key of the output of [`files`].
pub fn key() -> CacheKey {
    let key = CacheKey::default()
        .bytes(COMMIT)
        .bytes(REVISION.to_le_bytes());
    key.bytes(programs::INIT).bytes(programs::DRIVER)
}

/// All of the guest's file system but the kernel's modules. The first call builds the server.
pub fn files(cache: &Cache, scratch: &Path) -> Result<RootFs, Error> {
    programs::check()?;
    let toolchain = Toolchain::ensure(cache)?;
    let mut rootfs = programs::link(&toolchain, scratch)?;
    let mut paths = toolchain.runtime();
    for path in cache::list(&server::ensure(cache, &toolchain)?)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // ggml looks for its back ends beside the program.
        let is_beside = name == SERVER || name.starts_with("libggml-cpu");
        let dir = if is_beside {
            boot::ENGINE_DIR
        } else {
            boot::LIBRARY_DIR
        };
        paths.push(guest_mapping(dir, path));
    }
    for (host, guest) in paths {
        rootfs.insert(guest, fs::read(&host).at("read", host)?);
    }
    Ok(rootfs)
}
