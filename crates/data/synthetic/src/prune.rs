//! Deletes synthetic models, which are large and quick to generate again.

use engine::Cache;
use files::{Freed, Lock};

/// Deletes the models that are not being served or generated.
pub fn prune(cache: &Cache) -> Result<Vec<Freed>, files::Error> {
    let mut freed = Vec::new();
    let versions = files::children(&cache.path("synthetic"))?;
    for version in versions.iter().filter(|path| path.is_dir()) {
        for path in files::children(version)? {
            if path
                .extension()
                .is_some_and(|it| it == "gguf" || it == "partial")
                && path.with_extension("lock").exists()
                && let Some(_generator) = Lock::try_acquire(&path.with_extension("lock"))?
                && let Some(_server) = Lock::try_exclusive(&path)?
            {
                freed.push(Freed::remove("synthetic", path)?);
            }
        }
    }
    Ok(freed)
}
