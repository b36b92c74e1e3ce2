//! Automatic snapshots, and their budget.
//!
//! A boot snapshot is of a guest that has seen no prompt, so it is in the cache. A suspended VM holds
//! prompts, and is in the home. Neither is synced: after a power cut its checksums fail, and the VM boots.

use std::path::{Path, PathBuf};

use engine::CacheKey;
use files::{At, Error, Freed};
use home::Home;
use tempfile::NamedTempFile;
use vmm::SnapshotError;
use vmm::snapshot::{Manifest, Snapshot, sweep};

const EXTENSION: &str = "snapshot";

#[derive(Debug)]
pub struct SnapshotCache {
    pub(crate) boot_folder: PathBuf,
    suspended: PathBuf,
}

impl SnapshotCache {
    pub fn new(home: &Home) -> Self {
        Self {
            boot_folder: home.cache.path("ready"),
            suspended: home.dir.join("suspended"),
        }
    }

    /// Where a target is kept while it is suspended.
    pub fn suspended(&self, target: &str) -> PathBuf {
        let name = CacheKey::default()
            .bytes(target.to_ascii_lowercase())
            .name();
        self.suspended.join(name).with_extension(EXTENSION)
    }

    pub fn all_suspended(&self) -> Vec<Manifest> {
        let open = |path: PathBuf| Some(Snapshot::open(&path).ok()?.manifest);
        files_in(&self.suspended).filter_map(open).collect()
    }

    /// Removes the drafts whose writers were killed.
    pub fn sweep_drafts(&self) -> Result<Vec<Freed>, Error> {
        let mut freed = sweep(&self.boot_folder)?;
        freed.extend(sweep(&self.suspended)?);
        Ok(freed)
    }

    /// Gives `file` its name, and evicts the least recently used snapshots that are past `budget`.
    pub fn insert(&self, file: NamedTempFile, path: &Path, budget: u64) -> Result<(), Error> {
        file.persist(path)
            .map_err(|failure| failure.error)
            .at("create", path)?;
        let dated = |path: PathBuf| {
            let status = path.metadata().ok()?;
            Some((status.modified().ok()?, status.len(), path))
        };
        let mut all: Vec<_> = self.all().filter_map(dated).collect();
        all.sort();
        let mut total = 0u64;
        for (_, bytes, path) in all.into_iter().rev() {
            total = total.saturating_add(bytes);
            if total > budget {
                files::remove(&path)?;
            }
        }
        Ok(())
    }

    /// Removes what was abandoned or is damaged, and those whose models are gone.
    pub fn prune(&self) -> Result<Vec<Freed>, Error> {
        let mut freed = self.sweep_drafts()?;
        for path in self.all() {
            let is_useless = match Snapshot::open(&path) {
                Ok(snapshot) => !snapshot.manifest.model_path.exists(),
                Err(error) => matches!(error, SnapshotError::Files(Error::Damaged { .. })),
            };
            if is_useless {
                freed.push(Freed::remove("snapshot", path)?);
            }
        }
        Ok(freed)
    }

    fn all(&self) -> impl Iterator<Item = PathBuf> {
        files_in(&self.boot_folder).chain(files_in(&self.suspended))
    }
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let paths = files::children(folder).unwrap_or_default().into_iter();
    paths.filter(|path| path.extension().is_some_and(|it| it == EXTENSION))
}
