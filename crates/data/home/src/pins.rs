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
        let (name, of_blob) = (target.name().to_owned(), home.store.hash_of_blob(path));
        let path = path.to_owned();
        if !path.exists() {
            return Err(Error::FileLost { name, path });
        }
        let file = WatchedFile::open(&path)?;
        let Some(then) = of_blob.as_deref().or(pinned) else {
            return Ok(file);
        };
        // With the checksum in the key, damage that leaves the dates alone has the file hashed again.
        let key = CacheKey::default().bytes(file.checksum.to_le_bytes());
        let now = sha256(home, &path, key, |cached| cached == then)?;
        if now == then {
            return Ok(file);
        }
        if of_blob.is_none() {
            let then = then.into();
            return Err(Error::FileChanged {
                name,
                path,
                then,
                now,
            });
        }
        // Unless a pull has replaced it meanwhile.
        if file.is_at_path() {
            home.store.set_aside(&path, then)?;
        }
        Err(Error::FileLost { name, path })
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
            key = key.bytes(sha256(home, &file, CacheKey::default(), |it| {
                it.len() == 64
            })?);
        }
    }
    Ok(format!("{COMMIT}+{}", key.name()))
}

/// A file's hash. It is computed again only after the file's metadata or `key` has changed, or if
/// the cached one is not `believable`.
fn sha256(
    home: &Home,
    file: &Path,
    key: CacheKey,
    believable: impl Fn(&str) -> bool,
) -> Result<String, Error> {
    let key = key.file(file)?;
    let cached = home.cache.path("hashes").join(key.name());
    let known = std::fs::read_to_string(&cached).unwrap_or_default();
    if believable(&known) {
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
