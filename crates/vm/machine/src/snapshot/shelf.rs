//! The snapshots that are taken unasked, and their budget.
//!
//! A ready one is a guest that has booted and seen no prompt, so it is in the cache. A suspended
//! one holds prompts, and is in the home. Neither is worth waiting for the disk: after a power cut
//! its checksums fail, and the VM boots.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use engine::Key;
use files::{At, Freed};
use tempfile::NamedTempFile;

use super::{Draft, Error, Manifest, Snapshot, sweep};
use crate::Home;

const EXTENSION: &str = "snapshot";

#[derive(Debug)]
pub struct SnapshotCache {
    ready: PathBuf,
    suspended: PathBuf,
    budget: u64,
}

impl Home {
    /// Whether a gateway would resume the target where it left off.
    pub fn is_suspended(&self, target: &str) -> bool {
        SnapshotCache::new(self, 0).suspended(target).exists()
    }
}

impl SnapshotCache {
    pub fn new(home: &Home, budget: u64) -> Self {
        Self {
            ready: home.cache.path("ready"),
            suspended: home.dir.join("suspended"),
            budget,
        }
    }

    pub fn ready(&self, recipe: Key) -> PathBuf {
        self.ready.join(recipe.name()).with_extension(EXTENSION)
    }

    pub fn suspended(&self, target: &str) -> PathBuf {
        let name = Key::default().bytes(target.to_ascii_lowercase()).name();
        self.suspended.join(name).with_extension(EXTENSION)
    }

    pub fn all_suspended(&self) -> Vec<Manifest> {
        let open = |path: PathBuf| Some(Snapshot::open(&path).ok()?.manifest);
        files_in(&self.suspended).filter_map(open).collect()
    }

    pub fn draft(&self, path: &Path) -> Result<Draft, Error> {
        Draft::new(
            path.parent().expect("it is in one of our folders"),
            self.budget,
        )
    }

    /// Removes the drafts whose writers were killed.
    pub fn sweep(&self) -> Result<Vec<Freed>, Error> {
        let mut freed = sweep(&self.ready)?;
        freed.extend(sweep(&self.suspended)?);
        Ok(freed)
    }

    /// Makes room by removing those that were used longest ago.
    pub fn put(&self, file: NamedTempFile, path: &Path) -> Result<(), Error> {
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
            if total > self.budget {
                files::remove(&path)?;
            }
        }
        Ok(())
    }

    /// Counts a snapshot as used now.
    pub fn touch(path: &Path) {
        drop(File::open(path).and_then(|file| file.set_modified(SystemTime::now())));
    }

    /// Removes what was abandoned or is damaged, and those whose models are gone.
    pub fn prune(&self) -> Result<Vec<Freed>, Error> {
        let mut freed = self.sweep()?;
        for path in self.all() {
            let is_useless = match Snapshot::open(&path) {
                Ok(snapshot) => !snapshot.manifest.model_path.exists(),
                Err(error) => matches!(error, Error::Damaged { .. }),
            };
            if is_useless {
                let bytes = files::remove(&path)?;
                freed.push(Freed {
                    kind: "snapshot",
                    path,
                    bytes,
                });
            }
        }
        Ok(freed)
    }

    fn all(&self) -> impl Iterator<Item = PathBuf> {
        files_in(&self.ready).chain(files_in(&self.suspended))
    }
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let paths = files::children(folder).unwrap_or_default().into_iter();
    paths.filter(|path| path.extension().is_some_and(|it| it == EXTENSION))
}
