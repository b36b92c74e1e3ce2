//! The hashes that pin a model and an engine, and so show when either has changed.

use std::path::Path;
use std::sync::Arc;

use engine::{COMMIT, CacheKey, Engine};
use files::WatchedFile;

use crate::{Error, Home, Settings, Target};

/// Reads all of a target's files, and fails unless each has its pinned contents. A blob is pinned by
/// its name.
pub fn verify(home: &Home, target: &Target) -> Result<Vec<Arc<WatchedFile>>, Error> {
    let verify = |(path, pinned): (&Path, Option<&str>)| {
        let name = || target.name().to_owned();
        if !path.exists() {
            return Err(Error::FileLost {
                name: name(),
                path: path.into(),
            });
        }
        let (file, of_blob) = (WatchedFile::open(path)?, home.store.hash_of_blob(path));
        let Some(then) = of_blob.as_deref().or(pinned) else {
            return Ok(file);
        };
        // With the checksum in the key, damage that leaves the dates alone has the file hashed again.
        let now = sha256(
            home,
            path,
            CacheKey::default().bytes(file.checksum.to_le_bytes()),
        )?;
        match &of_blob {
            _ if now == then => Ok(file),
            Some(_) => {
                home.store.set_aside(path, then)?;
                Err(Error::FileLost {
                    name: name(),
                    path: path.into(),
                })
            }
            None => Err(Error::FileChanged {
                name: name(),
                path: path.into(),
                then: then.into(),
                now,
            }),
        }
    };
    target.files().map(verify).collect()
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
            key = key.bytes(sha256(home, &file, CacheKey::default())?);
        }
    }
    Ok(format!("{COMMIT}+{}", key.name()))
}

/// A file's hash. It is computed again only after the file's metadata or `key` has changed.
fn sha256(home: &Home, file: &Path, key: CacheKey) -> Result<String, Error> {
    let key = key.file(file)?;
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
