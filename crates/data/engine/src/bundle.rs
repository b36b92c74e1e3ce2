//! What a package carries beside the program, so that its user builds and downloads none of it.
//!
//! ```text
//! PREFIX/bin/nearmetal
//! PREFIX/lib/nearmetal/engine-COMMIT/
//! PREFIX/lib/nearmetal/kernel/
//! PREFIX/lib/nearmetal/initramfs-KEY
//! ```
//!
//! The names say which release they fit, so that another program in that `bin` passes over them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use files::At;
use ggml_sys::COMMIT;

use crate::{Arch, Cache, Engine, Error, Image, Kernel, Programs, cache, image};

const FOLDER: &str = "lib/nearmetal";

#[derive(Debug)]
pub struct Bundle(PathBuf);

impl Bundle {
    /// This program's, if it came in a package.
    pub(crate) fn installed() -> Option<&'static Self> {
        static FOUND: LazyLock<Option<Bundle>> = LazyLock::new(|| {
            let program = std::env::current_exe().ok()?.canonicalize().ok()?;
            let dir = program.parent()?.parent()?.join(FOLDER);
            dir.is_dir().then_some(Bundle(dir))
        });
        FOUND.as_ref()
    }

    pub(crate) fn engine(&self) -> PathBuf {
        self.0.join(format!("engine-{COMMIT}"))
    }

    pub(crate) fn kernel(&self) -> PathBuf {
        self.0.join("kernel")
    }

    pub(crate) fn initramfs(&self) -> PathBuf {
        let key = image::programs_key(Arch::HOST).name();
        self.0.join(format!("initramfs-{key}"))
    }

    /// Makes one under `prefix`, for hosts like this one.
    pub fn write(cache: &Cache, programs: Programs, prefix: &Path) -> Result<(), Error> {
        let bundle = Self(prefix.join(FOLDER));
        let engine = Engine::pinned(cache, programs)?;
        let kernel = Kernel::default(cache, Arch::HOST)?;
        let image = Image::ensure(cache, &engine, &kernel)?;
        copy_folder(engine.dir(), &bundle.engine())?;
        copy_folder(kernel.dir(), &bundle.kernel())?;
        let initramfs = bundle.initramfs();
        fs::copy(image.initramfs, &initramfs).at("create", &initramfs)?;
        Ok(())
    }
}

fn copy_folder(from: &Path, to: &Path) -> Result<(), Error> {
    fs::create_dir_all(to).at("create", to)?;
    for file in cache::list(from)? {
        cache::copy_into(&file, to)?;
    }
    Ok(())
}
