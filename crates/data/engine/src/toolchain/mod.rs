//! The pinned compilers, and the libraries that they link against.
//!
//! What a guest runs is built by these, and so needs nothing from the host's distribution. For x86-64
//! it is Debian's GCC, since that one build of llama.cpp also computes on the host, with OpenMP. For
//! arm64 it is clang, which runs on a Mac too.

mod zig;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use files::At;
use ggml_sys::COMMIT;

use crate::build::option;
use crate::debian::{Package, pins};
use crate::tool::Tool;
use crate::{Arch, Cache, Error};

/// The toolchains' revision. Raise it when a pin or an option changes, so that older ones are not reused.
pub const REVISION: u32 = 1;

const CMAKE_FILE: &str = "guest.cmake";

struct Recipe {
    packages: &'static [&'static [Package]],
    /// A script that runs each tool, and the names under which it is installed.
    script: &'static str,
    tools: &'static str,
    cmake_file: &'static str,
    /// Debian's name for the folders of libraries.
    multiarch: &'static str,
    /// The path by which programs name the dynamic loader.
    loader: &'static str,
    download_megabytes: u32,
}

const X86_64: Recipe = Recipe {
    packages: &[pins::X86_64_LIBRARIES, pins::X86_64_COMPILER],
    script: include_str!("gcc.sh"),
    tools: "cc c++ cc1 cc1plus collect2 as ld ar ranlib",
    cmake_file: include_str!("tools.cmake"),
    multiarch: "x86_64-linux-gnu",
    loader: "/lib64/ld-linux-x86-64.so.2",
    download_megabytes: 57,
};

const ARM64: Recipe = Recipe {
    packages: &[pins::ARM64_LIBRARIES],
    script: include_str!("clang.sh"),
    tools: "cc c++ ld.lld ar ranlib",
    cmake_file: concat!(include_str!("tools.cmake"), include_str!("arm64.cmake")),
    multiarch: "aarch64-linux-gnu",
    loader: "/lib/ld-linux-aarch64.so.1",
    download_megabytes: 105,
};

/// The cache entry for a toolchain or for what it has built. It is pruned with the engine's source.
pub fn entry(cache: &Cache, arch: Arch, name: &str) -> PathBuf {
    cache.path(format!("work/{COMMIT}/{arch}-r{REVISION}/{name}"))
}

pub struct Toolchain {
    dir: PathBuf,
    recipe: &'static Recipe,
}

impl Toolchain {
    pub fn ensure(cache: &Cache, arch: Arch) -> Result<Self, Error> {
        let recipe = match arch {
            Arch::X86_64 => &X86_64,
            Arch::Arm64 => &ARM64,
        };
        let make = |dir: &Path| {
            let size = recipe.download_megabytes;
            tracing::info!("Downloading a compiler and libraries for the {arch} guest ({size} MB)");
            let sysroot = dir.join("sysroot");
            let unpack = |package: Package| package.unpack(cache, &sysroot);
            let unpacked = platform::on_threads(recipe.packages.concat(), unpack);
            for result in unpacked.at("unpack into", &sysroot)? {
                result?;
            }
            if arch == Arch::Arm64 {
                zig::install(dir)?;
            }
            for path in recipe.tools.split(' ').map(|name| dir.join(name)) {
                fs::write(&path, recipe.script)
                    .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o755)))
                    .at("write", &path)?;
            }
            let path = dir.join(CMAKE_FILE);
            Ok::<_, Error>(fs::write(&path, recipe.cmake_file).at("write", &path)?)
        };
        let entry = entry(cache, arch, "toolchain");
        let dir = Cache::ensure(entry, "another download of the guest's compiler", make)?;
        // CMake reconfigures if the path changes, as it can when the cache is shared through links.
        let dir = dir.canonicalize().at("read", &dir)?;
        Ok(Self { dir, recipe })
    }

    /// The option with which CMake uses this toolchain.
    pub fn cmake_option(&self) -> OsString {
        option("CMAKE_TOOLCHAIN_FILE", &self.dir.join(CMAKE_FILE))
    }

    pub fn link(&self, archive: &Path, flags: &[&str], out: &Path) -> Result<(), Error> {
        const SHELL: Tool = Tool {
            program: "sh",
            package: "dash",
            purpose: "link the guest's programs",
        };
        SHELL.run(
            |sh| {
                let cc = sh.arg(self.dir.join("cc")).args(flags).arg(archive);
                cc.args([
                    "-lm",
                    "-Wl,--as-needed,--gc-sections,-z,defs,-z,now",
                    "-s",
                    "-o",
                ])
                .arg(out)
            },
            |_| (),
        )
    }

    /// The file of one of the sysroot's libraries.
    pub fn library(&self, name: &str) -> PathBuf {
        let [root, usr] = ["sysroot/lib", "sysroot/usr/lib"]
            .map(|dir| self.dir.join(dir).join(self.recipe.multiarch).join(name));
        if root.exists() { root } else { usr }
    }

    /// The dynamic loader's file, and its path in the guest.
    pub fn loader(&self) -> (PathBuf, &'static str) {
        let loader = self.recipe.loader;
        (self.dir.join(format!("sysroot{loader}")), loader)
    }
}
