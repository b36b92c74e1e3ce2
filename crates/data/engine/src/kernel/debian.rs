//! Kernels from apt. They are downloaded and unpacked, never installed, so this needs no root and
//! leaves the host's boot loader alone. apt checks them against the distribution's signatures.

use std::fs;
use std::path::{Path, PathBuf};

use files::At;

use crate::tool::Tool;
use crate::{Error, cache};

const PURPOSE: &str = "download the guest's kernel";
pub const APT_GET: Tool = Tool {
    program: "apt-get",
    package: "apt",
    purpose: PURPOSE,
};
const APT_CACHE: Tool = Tool {
    program: "apt-cache",
    package: "apt",
    purpose: PURPOSE,
};
const DPKG_DEB: Tool = Tool {
    program: "dpkg-deb",
    package: "dpkg",
    purpose: PURPOSE,
};

/// Packages that depend on the newest cloud kernel of their series. Debian 12 has both.
const SERIES: [&str; 2] = ["linux-image-6.12-cloud-amd64", "linux-image-cloud-amd64"];

pub fn is_debian() -> bool {
    fs::read_to_string("/etc/os-release")
        .is_ok_and(|text| text.lines().any(|line| line == "ID=debian"))
}

pub fn cloud_kernel() -> Result<Vec<String>, Error> {
    let dependency = |series| {
        let lines = APT_CACHE.lines(|apt| apt.args(["depends", series])).ok()?;
        let mut packages = lines
            .iter()
            .filter_map(|line| line.trim().strip_prefix("Depends: "));
        packages
            .find(|package| package.starts_with("linux-image-"))
            .map(|package| vec![package.to_owned()])
    };
    let unknown = || {
        Error::NoKernel(
            "apt knows no linux-image-cloud-amd64 until `apt-get update` has been run".into(),
        )
    };
    SERIES.into_iter().find_map(dependency).ok_or_else(unknown)
}

/// Unpacks `packages` under `root`, and returns the kernel among their files.
pub fn unpack(packages: &[String], root: &Path) -> Result<PathBuf, Error> {
    let names = packages.join(" and ");
    tracing::info!("Downloading {names} for the guest");
    fs::create_dir(root).at("create", root)?;
    APT_GET
        .run(
            |apt| apt.current_dir(root).arg("download").args(packages),
            |_| (),
        )
        .map_err(|error| {
            Error::NoKernel(format!(
                "{error}\nIf apt's lists are old, run `apt-get update`"
            ))
        })?;
    for package in cache::list(root)? {
        DPKG_DEB.run(|dpkg| dpkg.arg("--extract").args([&package, root]), |_| ())?;
    }
    kernel_in(root)
}

/// The kernel among the files of packages that are unpacked under `root`.
pub fn kernel_in(root: &Path) -> Result<PathBuf, Error> {
    let is_kernel = |path: &PathBuf| {
        path.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"vmlinuz"))
    };
    let boot = cache::list(&root.join("boot")).unwrap_or_default();
    boot.into_iter()
        .find(is_kernel)
        .ok_or_else(|| Error::NoKernel("its package holds no vmlinuz".into()))
}
