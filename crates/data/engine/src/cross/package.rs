//! Debian 12's arm64 packages, fetched and unpacked without apt or dpkg.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use files::At;
use net::Download;

use crate::{Cache, Error, compression};

const MIRROR_VARIABLE: &str = "NEARMETAL_DEBIAN_MIRROR";

/// Debian's mirrors. A release moves from the first to the second when its support ends.
const MIRRORS: [&str; 2] = [
    "https://deb.debian.org/debian",
    "https://archive.debian.org/debian",
];

#[derive(Clone, Copy, Debug)]
pub struct Package {
    /// The path under `pool/main`.
    path: &'static str,
    sha256: &'static str,
}

pub const KERNEL: Package = Package {
    path: "l/linux-signed-arm64/linux-image-6.1.0-50-cloud-arm64_6.1.176-1_arm64.deb",
    sha256: "9d41a53f5d687ae1a33cf546d0ed8be955f72e5f9e97b2b4e45e41dff3353b97",
};

/// The C and C++ libraries, with their headers.
pub const SYSROOT: [Package; 7] = [
    Package {
        path: "g/gcc-12/libgcc-12-dev_12.2.0-14+deb12u1_arm64.deb",
        sha256: "c83d28b7c3397c25f15ae17783fce78716a3d7cd415940940cc2af8dc4db8d6d",
    },
    Package {
        path: "g/gcc-12/libgcc-s1_12.2.0-14+deb12u1_arm64.deb",
        sha256: "576926b283613db80168ddf76380a3bd877602778cf0d226caa7bfbfa71eacf3",
    },
    Package {
        path: "g/gcc-12/libstdc++-12-dev_12.2.0-14+deb12u1_arm64.deb",
        sha256: "b74b18927037498c10c8c5dd7a0abe132b4d90188ca5d6e899a4f777c6d52a74",
    },
    Package {
        path: "g/gcc-12/libstdc++6_12.2.0-14+deb12u1_arm64.deb",
        sha256: "26e138c677a985775331373828a6c286c551ff397cb735d00e2383cb273d1cb2",
    },
    Package {
        path: "g/glibc/libc6_2.36-9+deb12u14_arm64.deb",
        sha256: "01f4330719fd4f65580e16ea5a0527f372fca750e8f588d26deaf09f2d3b1cf4",
    },
    Package {
        path: "g/glibc/libc6-dev_2.36-9+deb12u14_arm64.deb",
        sha256: "8bc395bf2ee9939f1a6ae395f974cffdcf541d98f99adfe89ce7e4bef36d159e",
    },
    Package {
        path: "l/linux/linux-libc-dev_6.1.176-1_arm64.deb",
        sha256: "eeca5ec13bed7206f8171fab9a48e84119dcc20cc79557f104628447a524ad10",
    },
];

impl Package {
    pub fn file_name(self) -> &'static str {
        self.path.rsplit('/').next().unwrap_or(self.path)
    }

    /// Unpacks the package under `root`, downloading it unless it is in `sources` already.
    pub fn unpack(self, cache: &Cache, root: &Path) -> Result<(), Error> {
        let file = cache.path("sources").join(self.file_name());
        match std::env::var(MIRROR_VARIABLE) {
            Ok(mirror) if !mirror.is_empty() => self.download(&mirror, &file),
            _ => self
                .download(MIRRORS[0], &file)
                .or_else(|first| self.download(MIRRORS[1], &file).map_err(|_| first)),
        }
        .map_err(|cause| Error::Package {
            file: file.clone(),
            variable: MIRROR_VARIABLE,
            cause: cause.into(),
        })?;
        Ok(extract(&file, root).at("unpack", &file)?)
    }

    fn download(self, mirror: &str, file: &Path) -> Result<(), net::Error> {
        let mirror = mirror.trim_end_matches('/');
        Download::new(format!("{mirror}/pool/main/{}", self.path))
            .label(self.file_name())
            .sha256(self.sha256)
            .save(file)
    }
}

fn extract(package: &Path, root: &Path) -> io::Result<()> {
    let mut members = ar::Archive::new(File::open(package)?);
    let mut data = Vec::new();
    while let Some(mut member) = members.next_entry().transpose()? {
        if member.header().identifier().starts_with(b"data.tar") {
            member.read_to_end(&mut data)?;
        }
    }
    fs::create_dir_all(root)?;
    for entry in tar::Archive::new(&compression::decompress(&data)?[..]).entries()? {
        let mut entry = entry?;
        entry.unpack_in(root)?;
        // An absolute link would lead to the host's own libraries.
        if let Some(target) = entry.link_name()?.filter(|target| target.is_absolute()) {
            let path = entry.path()?;
            fs::remove_file(root.join(&path))?;
            std::os::unix::fs::symlink(relative(&path, &target), root.join(&path))?;
        }
    }
    Ok(())
}

/// The relative path to an absolute `target` from a `link` whose path begins at the same root.
fn relative(link: &Path, target: &Path) -> PathBuf {
    let folders = link.iter().filter(|&name| name != ".").skip(1);
    let up = folders.map(|_| "..".as_ref());
    up.chain(target.iter().skip(1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absolute_link_stays_inside_the_root() {
        let link = relative("./usr/lib/arm/libm.so".as_ref(), "/lib/libm.so.6".as_ref());
        assert_eq!(link, Path::new("../../../lib/libm.so.6"));
    }
}
