//! A compiler and a linker for the guest, and the libraries that they link against.
//!
//! The tools are the clang and lld inside zig, which is on PyPI for every supported host.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use files::At;
use wire::boot;

use super::package::SYSROOT;
use crate::rootfs::guest_mapping;
use crate::source::PIP;
use crate::tool::Tool;
use crate::{Cache, Error};

const ZIG: &str = "ziglang==0.15.2";

/// The SHA-256 of zig's wheels for Apple silicon, x86-64 Linux and arm64 Linux.
const WHEELS: [&str; 3] = [
    "acae2a9ce67ed249ad68d42c21bc73b5f9d51a33ba5ea42f609f78683e8d9bb7",
    "806316453d1ede7174ed3fefb8e5348154629089c3bb5fe812dfd0e172fac130",
    "edc0aa60ec964a4cf462d40f68d7de242ddf37fd9a80f2afaee6397059463230",
];

/// The names under which `tool.sh` is installed.
const TOOLS: [&str; 5] = ["cc", "c++", "ld.lld", "ar", "ranlib"];
const CMAKE_FILE: &str = "guest.cmake";

/// The libraries that the guest's programs load, by their paths in the sysroot.
const RUNTIME: [&str; 5] = [
    "lib/aarch64-linux-gnu/ld-linux-aarch64.so.1",
    "lib/aarch64-linux-gnu/libc.so.6",
    "lib/aarch64-linux-gnu/libm.so.6",
    "lib/aarch64-linux-gnu/libgcc_s.so.1",
    "usr/lib/aarch64-linux-gnu/libstdc++.so.6",
];

#[derive(Debug)]
pub struct Toolchain(PathBuf);

impl Toolchain {
    pub fn ensure(cache: &Cache) -> Result<Self, Error> {
        let make = |dir: &Path| {
            tracing::info!("Downloading a compiler and libraries for the arm64 guest (105 MB)");
            for package in SYSROOT {
                package.unpack(cache, &dir.join("sysroot"))?;
            }
            install_zig(dir)?;
            for path in TOOLS.map(|name| dir.join(name)) {
                fs::write(&path, include_str!("tool.sh"))
                    .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o755)))
                    .at("write", &path)?;
            }
            let path = dir.join(CMAKE_FILE);
            Ok::<_, Error>(fs::write(&path, include_str!("guest.cmake")).at("write", &path)?)
        };
        let entry = super::entry(cache, "toolchain");
        let dir = Cache::ensure(entry, "another download of the guest's compiler", make)?;
        // CMake reconfigures if the path changes, as it can when the cache is shared through links.
        Ok(Self(dir.canonicalize().at("read", &dir)?))
    }

    pub fn cmake_file(&self) -> PathBuf {
        self.0.join(CMAKE_FILE)
    }

    pub fn link(&self, archive: &Path, flags: &[&str], out: &Path) -> Result<(), Error> {
        const SHELL: Tool = Tool {
            program: "sh",
            package: "dash",
            purpose: "link the guest's programs",
        };
        SHELL.run(
            |sh| {
                let cc = sh.arg(self.0.join("cc")).args(flags).arg(archive);
                cc.args(["-lm", "-Wl,--as-needed,--gc-sections,-z,defs", "-s", "-o"])
                    .arg(out)
            },
            |_| (),
        )
    }

    /// The C and C++ libraries: each one's path on the host, and its path in the guest.
    pub fn runtime(&self) -> Vec<(PathBuf, PathBuf)> {
        let paths = RUNTIME.map(|path| self.0.join("sysroot").join(path));
        paths
            .map(|path| guest_mapping(boot::LIBRARY_DIR, path))
            .into()
    }
}

/// Installs zig into `dir`, keeping only the program and clang's own headers.
fn install_zig(dir: &Path) -> Result<(), Error> {
    let scratch = dir.join("pip");
    let hashes = WHEELS.map(|hash| format!(" --hash=sha256:{hash}")).concat();
    files::write_atomic(scratch.join("requirements.txt"), format!("{ZIG}{hashes}\n"))?;
    let flags = "install --no-deps --no-compile --no-user --only-binary :all: --progress-bar off \
                 --target wheel --requirement requirements.txt";
    let pip = Tool {
        purpose: "download the guest's compiler",
        ..PIP
    };
    pip.run(
        |pip| pip.current_dir(&scratch).args(flags.split_whitespace()),
        |_| (),
    )?;
    for (from, to) in [("zig", "zig"), ("lib/include", "include")] {
        let from = scratch.join("wheel/ziglang").join(from);
        fs::rename(&from, dir.join(to)).at("move", &from)?;
    }
    Ok(files::remove(&scratch).map(drop)?)
}
