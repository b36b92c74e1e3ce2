//! Builds the programs that run inside guests, so that the binary can embed them.
//!
//! A program that cannot be built on this host is left as an empty file, and the driver that needs
//! it then says what is missing.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

const X86_64: &str = "x86_64-unknown-linux-gnu";
const ARM64: &str = "aarch64-unknown-linux-gnu";

/// Where `scripts/setup` puts a second Rust, if the first cannot get a library for [`ARM64`].
const CROSS_RUST: &str = "target/cross-rust";

const SOURCES: [&str; 5] = [
    "guest",
    "crates/compute/wire",
    "crates/compute/ggml-sys",
    "Cargo.toml",
    "Cargo.lock",
];

fn variable(name: &str) -> OsString {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"))
}

struct Toolchain {
    cargo: PathBuf,
    rustc: PathBuf,
}

impl Toolchain {
    fn has_library(&self, target: &str) -> bool {
        let mut rustc = Command::new(&self.rustc);
        let query = rustc.args(["--print=target-libdir", "--target", target]);
        query
            .output()
            .is_ok_and(|output| Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir())
    }

    /// Runs cargo with `args`, and returns the folder of what it built.
    fn build(&self, root: &Path, target: &str, args: &str) -> PathBuf {
        // Beside the profile's `build` folder, so that clippy and the real build share the work.
        let out = PathBuf::from(variable("OUT_DIR"));
        let target_dir = out.ancestors().nth(3).unwrap_or(&out).join("guest");
        let status = Command::new(&self.cargo)
            .args(args.split_whitespace())
            .args(["--profile=guest", "--target", target, "--target-dir"])
            .arg(&target_dir)
            .current_dir(root)
            .env("RUSTC", &self.rustc)
            // The guest's CPU is not this one, whatever the host's flags say.
            .env_remove("CARGO_ENCODED_RUSTFLAGS")
            .env_remove("RUSTFLAGS")
            .env_remove("RUSTC_WORKSPACE_WRAPPER")
            .status()
            .expect("cargo runs");
        assert!(status.success(), "`cargo {args}` failed for {target}");
        target_dir.join(target).join("guest")
    }
}

fn embed(name: &str, built: Option<PathBuf>) {
    let bytes = built.map(|path| fs::read(path).expect("cargo has just built it"));
    let path = Path::new(&variable("OUT_DIR")).join(name);
    fs::write(path, bytes.unwrap_or_default()).expect("the build's folder is writable");
}

/// Adds the contents of all files under `path` to `hash`.
fn hash_tree(path: &Path, hash: &mut Sha256) {
    let Ok(entries) = fs::read_dir(path) else {
        return hash.update(fs::read(path).expect("the source is readable"));
    };
    let mut children = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    children.sort();
    children.iter().for_each(|child| hash_tree(child, hash));
}

fn main() {
    let root = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../../..");
    let host = variable("TARGET").into_string().expect("it is ASCII");
    let is_linux = variable("CARGO_CFG_TARGET_OS") == "linux";
    let own = Toolchain {
        cargo: variable("CARGO").into(),
        rustc: variable("RUSTC").into(),
    };

    // The host's driver is also its guest's, and one run of the optimiser gives both kinds of library.
    let library = |name: &str, target: &str| {
        let is_loaded_here = name == "driver" && target == host;
        let more = if is_loaded_here { ",cdylib" } else { "" };
        format!("rustc --package nearmetal-{name} --lib --crate-type staticlib{more}")
    };
    let built = is_linux.then(|| own.build(&root, &host, &library("driver", &host)));
    let file = "libnearmetal_driver.so";
    embed(file, built.map(|dir| dir.join(file)));

    let built = own.build(&root, &host, "build --package nearmetal-metal-shim");
    let shim = built.join("libnearmetal_metal_shim");
    let extension = if is_linux { "so" } else { "dylib" };
    embed("metal-shim", Some(shim.with_extension(extension)));

    let [cargo, rustc] = ["bin/cargo", "bin/rustc"].map(|it| root.join(CROSS_RUST).join(it));
    let other = Toolchain { cargo, rustc };
    // An x86-64 guest runs the host's engine, so only an x86-64 Linux host can have one.
    let for_x86_64 = Some(&own).filter(|_| host == X86_64);
    let for_arm64 = [&own, &other].into_iter().find(|it| it.has_library(ARM64));
    for (arch, target, rust) in [("x86-64", X86_64, for_x86_64), ("arm64", ARM64, for_arm64)] {
        for name in ["init", "driver"] {
            let built = rust.map(|rust| rust.build(&root, target, &library(name, target)));
            let archive = built.map(|dir| dir.join(format!("libnearmetal_{name}.a")));
            embed(&format!("{arch}-{name}.a"), archive);
        }
    }

    let mut hash = Sha256::new();
    for source in SOURCES.map(|source| root.join(source)) {
        println!("cargo::rerun-if-changed={}", source.display());
        hash_tree(&source, &mut hash);
    }
    let hash = hex::encode(hash.finalize());
    println!("cargo::rustc-env=GUEST_SOURCE_HASH={hash}");
}
