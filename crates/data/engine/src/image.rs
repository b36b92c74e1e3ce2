//! The guest's whole file system, as an initramfs: init, the engine, the driver, and the libraries
//! that they need. An x86-64 guest has the host's own copies of them all.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cpio::newc::{Builder, ModeFileType, trailer};
use files::At;
use wire::boot;

use crate::rootfs::{RootFs, guest_mapping};
use crate::tool::LDD;
use crate::{
    Arch, Bundle, Cache, CacheKey, DRIVER, Engine, Error, INIT, Kernel, SERVER, cross, variant,
};

/// The kernel and initramfs that QEMU boots.
#[derive(Clone, Debug)]
pub struct Image {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

impl Image {
    pub fn ensure(cache: &Cache, engine: &Engine, kernel: &Kernel) -> Result<Self, Error> {
        let bundled = Bundle::installed()
            .filter(|it| it.engine() == engine.dir() && it.kernel() == kernel.dir())
            .map(|bundle| bundle.initramfs(programs_key(Arch::HOST)))
            .filter(|path| path.is_file());
        Ok(Self {
            kernel: kernel.image(),
            initramfs: bundled.map_or_else(|| Self::make(cache, engine, kernel), Ok)?,
        })
    }

    fn make(cache: &Cache, engine: &Engine, kernel: &Kernel) -> Result<PathBuf, Error> {
        let dir = Cache::ensure(
            entry(cache, engine, &kernel.image(), kernel.arch())?,
            "another build of the guest image",
            |dir| {
                let path = dir.join("initramfs");
                let mut rootfs = match kernel.arch() {
                    Arch::X86_64 => host_files(engine, dir)?,
                    Arch::Arm64 => cross::files(cache, dir)?,
                };
                for module in kernel.modules()? {
                    let (host, guest) = guest_mapping(boot::MODULES_DIR, module);
                    rootfs.insert(guest, fs::read(&host).at("read", host)?);
                }
                Ok::<_, Error>(
                    File::create(&path)
                        .and_then(|file| archive(&rootfs, BufWriter::new(file)))
                        .at("write", &path)?,
                )
            },
        )?;
        Ok(dir.join("initramfs"))
    }
}

impl Arch {
    /// Fails, before anything slow is done, if this program cannot make the image for `self`.
    pub fn check(self) -> Result<(), Error> {
        match self {
            // An x86-64 image is made of the host's own engine and libraries.
            Self::X86_64 if cfg!(all(target_os = "linux", target_arch = "x86_64")) => Ok(()),
            Self::X86_64 => Err(Error::ForeignGuest),
            Self::Arm64 => cross::programs::check(),
        }
    }
}

/// The cache key of the programs that this binary puts into a guest of `arch`.
pub(crate) fn programs_key(arch: Arch) -> CacheKey {
    match arch {
        Arch::X86_64 => CacheKey::default().bytes(INIT).bytes(DRIVER),
        Arch::Arm64 => cross::key(),
    }
}

/// The cache entry for the image of this engine, this kernel and our own init and driver.
pub(crate) fn entry(
    cache: &Cache,
    engine: &Engine,
    kernel: &Path,
    arch: Arch,
) -> Result<PathBuf, Error> {
    let mut key = programs_key(arch);
    // An arm64 guest has a server of its own.
    if arch == Arch::X86_64 {
        key = key.bytes(engine.key()?.name());
    }
    Ok(cache.path("images").join(key.file(kernel)?.name()))
}

fn host_files(engine: &Engine, scratch: &Path) -> Result<RootFs, Error> {
    let mut backends = engine.cpu_backends()?;
    if let Some(baseline) = backends
        .iter()
        .find(|path| path.ends_with(format!("libggml-cpu-{}.so", variant::BASELINE)))
    {
        backends = vec![baseline.clone()];
    }
    let (init, driver) = (scratch.join("init"), scratch.join("driver"));
    let mut programs = vec![
        (init.clone(), PathBuf::from("/init")),
        (driver.clone(), boot::DRIVER.into()),
    ];
    for (path, bytes) in [(&init, INIT), (&driver, DRIVER)] {
        fs::write(path, bytes)
            .and_then(|()| fs::set_permissions(path, PermissionsExt::from_mode(0o755)))
            .at("write", path)?;
    }
    programs.extend(
        backends
            .into_iter()
            .chain([engine.dir().join(SERVER)])
            .map(|path| guest_mapping(boot::ENGINE_DIR, path)),
    );

    let mut files = BTreeSet::new();
    for (program, _) in &programs {
        files.extend(libraries(program)?);
    }
    let read = |(host, guest): (PathBuf, PathBuf)| Ok((guest, fs::read(&host).at("read", host)?));
    let rootfs = files
        .into_iter()
        .chain(programs)
        .map(read)
        .collect::<Result<RootFs, Error>>();
    [init, driver]
        .iter()
        .try_for_each(|path| fs::remove_file(path).at("remove", path))?;
    rootfs
}

/// The libraries that `program` needs: each one's host path, and its path for the guest's loader.
fn libraries(program: &Path) -> Result<Vec<(PathBuf, PathBuf)>, Error> {
    let mut found = Vec::new();
    for line in LDD.lines(|ldd| {
        ldd.arg(program)
            .env("LD_LIBRARY_PATH", "$ORIGIN")
            .env_remove("LD_PRELOAD")
    })? {
        let line = line.trim();
        let line = line.rsplit_once(" (0x").map_or(line, |(line, _)| line);
        match line.split_once(" => ") {
            Some((name, "not found")) => {
                return Err(Error::Library {
                    program: program.into(),
                    library: name.into(),
                });
            }
            // `join` leaves an absolute name as it is.
            Some((name, path)) => {
                found.push((path.into(), Path::new(boot::LIBRARY_DIR).join(name)))
            }
            // The loader itself, which a program names by its full path.
            None if line.starts_with('/') => found.push((line.into(), line.into())),
            None => {}
        }
    }
    Ok(found)
}

fn archive(rootfs: &RootFs, mut out: impl Write) -> io::Result<()> {
    let parents = rootfs.keys().flat_map(|path| path.ancestors().skip(1));
    let folders: BTreeSet<&Path> = parents
        .chain([Path::new(boot::MODULES_DIR)])
        .filter(|dir| dir.parent().is_some())
        .collect();
    let folders = folders
        .into_iter()
        .map(|dir| (dir, ModeFileType::Directory, &[][..]));
    let files = rootfs
        .iter()
        .map(|(path, bytes)| (path.as_path(), ModeFileType::Regular, &bytes[..]));
    for (path, kind, bytes) in folders.chain(files) {
        let header = Builder::new(path.to_string_lossy().trim_start_matches('/'))
            .mode(0o755)
            .set_mode_file_type(kind);
        let mut entry = header.write(&mut out, bytes.len().try_into().map_err(io::Error::other)?);
        entry.write_all(bytes)?;
        entry.finish()?;
    }
    trailer(out)?.flush()
}
