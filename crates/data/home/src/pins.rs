//! The hashes that pin a model and an engine, and so show when either has changed.

use std::path::Path;

use engine::{COMMIT, CacheKey, Engine};
use models::Model;

use crate::{Error, Home, Settings};

/// The SHA-256 of each of the model's files.
pub fn model(home: &Home, model: &Model) -> Result<Vec<String>, Error> {
    model.files().map(|file| sha256(home, file)).collect()
}

/// llama.cpp's commit, and for a prebuilt engine a hash of its server and libraries.
pub fn engine(home: &Home, settings: &Settings) -> Result<String, Error> {
    let Some(dir) = &settings.engine else {
        return Ok(COMMIT.into());
    };
    let mut key = CacheKey::default();
    for file in files::children(Engine::prebuilt(dir)?.dir())? {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let is_library = name.contains(".so") || name.ends_with(".dylib");
        if file.is_file() && (name == engine::SERVER || is_library) {
            key = key.bytes(sha256(home, &file)?);
        }
    }
    Ok(format!("{COMMIT}+{}", key.name()))
}

/// A file's hash. The file is read again only after it has changed, or the cache has been deleted.
fn sha256(home: &Home, file: &Path) -> Result<String, Error> {
    let key = CacheKey::default().file(file)?;
    let cached = home.cache.path("hashes").join(key.name());
    let known = std::fs::read_to_string(&cached).unwrap_or_default();
    if known.len() == 64 {
        return Ok(known);
    }
    if files::size(file)? > 4 << 30 {
        tracing::info!("Hashing {}, once", file.display());
    }
    let hash = files::sha256(file)?;
    // Without the cached hash, the next call is only slower.
    drop(files::write_atomic(cached, &hash));
    Ok(hash)
}
