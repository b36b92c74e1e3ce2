//! The folders that nearmetal keeps things in.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use engine::{Cache, CacheKey};
use files::At;
use models::Store;

/// One user's data, and the cache that it may share with other homes.
#[derive(Clone, Debug)]
pub struct Home {
    pub dir: PathBuf,
    pub cache: Cache,
    pub store: Store,
}

impl Home {
    /// A home in `dir`, with its cache in `cache`. Both paths are absolute.
    pub fn new(dir: PathBuf, cache: PathBuf) -> Self {
        Self {
            store: Store::new(&dir),
            dir,
            cache: Cache::new(cache),
        }
    }

    /// The folder of the cache that has a link to each home that has used the cache.
    pub fn links_folder(&self) -> PathBuf {
        self.cache.path("homes")
    }

    /// Links this home from the cache, so that a prune in another home keeps what this one needs.
    pub fn link_from_cache(&self) -> Result<(), files::Error> {
        let folder = self.links_folder();
        let key = CacheKey::default().bytes(self.dir.as_os_str().as_encoded_bytes());
        let link = folder.join(key.name());
        match fs::create_dir_all(&folder).and_then(|()| symlink(&self.dir, &link)) {
            Err(_) if link.is_symlink() => Ok(()),
            made => made.at("create", &link),
        }
    }
}
