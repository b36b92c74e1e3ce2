//! The guest's kernel, and the few modules that it needs.

mod debian;
mod format;
mod modules;

use std::fs;
use std::path::{Path, PathBuf};

use files::At;

use crate::{Arch, Bundle, Cache, CacheKey, Error, cache, cross};

/// A kernel in the cache, in the form that boots fastest.
#[derive(Clone, Debug)]
pub struct Kernel {
    dir: PathBuf,
    arch: Arch,
}

const WAITING_FOR: &str = "another copy of the kernel";

impl Kernel {
    pub fn default(cache: &Cache, arch: Arch) -> Result<Self, Error> {
        let bundled = Bundle::installed().map(Bundle::kernel);
        let dir = match (
            bundled.filter(|dir| arch == Arch::HOST && dir.is_dir()),
            arch,
        ) {
            (Some(dir), _) => dir,
            (None, Arch::X86_64) => Self::of_host(cache)?,
            (None, Arch::Arm64) => Self::pinned(cache)?,
        };
        Ok(Self { dir, arch })
    }

    /// Debian's cloud kernel for arm64, which any host can fetch.
    fn pinned(cache: &Cache) -> Result<PathBuf, Error> {
        let package = cross::package::KERNEL;
        let name = package.file_name().trim_end_matches(".deb");
        Self::unpack(cache, name, Arch::Arm64, |root| {
            package.unpack(cache, root)?;
            debian::kernel_in(root)
        })
    }

    /// Debian's cloud kernel on Debian, and otherwise the kernel that this host runs.
    fn of_host(cache: &Cache) -> Result<PathBuf, Error> {
        if debian::is_debian() {
            return Self::download(cache, "debian-cloud", debian::cloud_kernel);
        }
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let release = release.trim();
        let candidates = [
            format!("/boot/vmlinuz-{release}"),
            format!("/lib/modules/{release}/vmlinuz"),
        ];
        match candidates.iter().find(|path| fs::File::open(path).is_ok()) {
            Some(path) => Ok(Self::at(cache, path.as_ref(), Arch::X86_64)?.dir),
            // Ubuntu lets only root read its kernels, but lets anyone download them.
            None if debian::APT_GET.find().is_ok() => Self::download(cache, release, || {
                Ok(["image", "modules"]
                    .map(|part| format!("linux-{part}-{release}"))
                    .into())
            }),
            None => Err(Error::NoKernel(format!(
                "cannot read {}",
                candidates.join(" or ")
            ))),
        }
    }

    /// The kernel at `path`. Its modules are in `../lib/modules` from its folder, or the host's.
    pub fn at(cache: &Cache, path: &Path, arch: Arch) -> Result<Self, Error> {
        let path = path.canonicalize().at("read the kernel", path)?;
        let name = CacheKey::default()
            .file(&path)?
            .bytes(arch.into_str())
            .name();
        let dir = Cache::ensure(cache.path("kernels").join(name), WAITING_FOR, |dir| {
            extract(&path, arch, dir)
        })?;
        Ok(Self { dir, arch })
    }

    fn download(
        cache: &Cache,
        name: &str,
        packages: impl FnOnce() -> Result<Vec<String>, Error>,
    ) -> Result<PathBuf, Error> {
        Self::unpack(cache, name, Arch::X86_64, |root| {
            debian::unpack(&packages()?, root)
        })
    }

    /// Caches a kernel from packages. `fill` unpacks them under a folder and returns the kernel.
    fn unpack(
        cache: &Cache,
        name: &str,
        arch: Arch,
        fill: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        Cache::ensure(cache.path("kernels").join(name), WAITING_FOR, |dir| {
            let root = dir.join("packages");
            extract(&fill(&root)?, arch, dir)?;
            Ok(fs::remove_dir_all(&root).at("remove", &root)?)
        })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn arch(&self) -> Arch {
        self.arch
    }

    pub(crate) fn image(&self) -> PathBuf {
        self.dir.join("kernel")
    }

    /// The kernel's modules, in load order.
    pub(crate) fn modules(&self) -> Result<Vec<PathBuf>, Error> {
        Ok(cache::list(&self.dir)?
            .into_iter()
            .filter(|path| *path != self.image())
            .collect())
    }
}

fn extract(path: &Path, arch: Arch, out: &Path) -> Result<(), Error> {
    let bytes = fs::read(path).at("read the kernel", path)?;
    let (release, bytes) =
        format::read(bytes, arch).ok_or_else(|| Error::NotKernel(path.into(), arch))?;
    let roots = [
        path.with_file_name("../lib/modules"),
        path.with_file_name("../usr/lib/modules"),
        "/lib/modules".into(),
    ];
    // A kernel without modules may have all that it needs built in. If not, init says so.
    if let Some(dir) = roots
        .iter()
        .map(|root| root.join(&release))
        .find(|dir| dir.is_dir())
    {
        for (index, (name, module)) in modules::needed(&dir)?.into_iter().enumerate() {
            let path = out.join(format!("{index:02}-{name}.ko"));
            fs::write(&path, module).at("write", &path)?;
        }
    }
    let path = out.join("kernel");
    Ok(fs::write(&path, bytes).at("write", &path)?)
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn a_file_that_is_no_kernel_is_refused() {
        let root = tempfile::tempdir().unwrap();
        for &arch in Arch::VARIANTS {
            let refusal = Kernel::at(&Cache::new(root.path().into()), "/bin/sh".as_ref(), arch);
            assert!(matches!(refusal, Err(Error::NotKernel(..))), "{refusal:?}");
        }
    }
}
