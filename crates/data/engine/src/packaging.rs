//! Writes the [`Bundle`] of a package.

use std::fs;
use std::path::Path;

use files::At;

use crate::{Arch, Bundle, Cache, Engine, Error, Image, Kernel, Programs, cache, image};

impl Bundle {
    /// Writes a bundle under `prefix`, for hosts like this host.
    pub fn write(cache: &Cache, programs: Programs, prefix: &Path) -> Result<(), Error> {
        let bundle = Self::under(prefix);
        let engine = Engine::pinned(cache, programs)?;
        let kernel = Kernel::default(cache, Arch::HOST)?;
        let image = Image::ensure(cache, &engine, &kernel)?;
        copy_folder(engine.dir(), &bundle.engine())?;
        copy_folder(kernel.dir(), &bundle.kernel())?;
        let initramfs = bundle.initramfs(image::programs_key(Arch::HOST));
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
