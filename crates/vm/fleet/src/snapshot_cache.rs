//! Automatic snapshots, and the budget on disk that they share with cached prompts.
//!
//! A boot snapshot is of a guest that has seen no prompt, so it is in the cache. A suspended VM holds
//! prompts, and is in the home. Neither is synced: after a power cut its checksums fail, and the VM boots.

use std::path::{Path, PathBuf};

use engine::CacheKey;
use files::{At, Error, Freed};
use home::Home;
use prompts::Tenant;
use tempfile::NamedTempFile;
use vmm::SnapshotError;
use vmm::snapshot::{Manifest, Snapshot, sweep};

const EXTENSION: &str = "snapshot";

#[derive(Debug)]
pub struct SnapshotCache {
    pub(crate) boot_folder: PathBuf,
    suspended: PathBuf,
    prompts: PathBuf,
}

impl SnapshotCache {
    pub fn new(home: &Home) -> Self {
        Self {
            boot_folder: home.cache.path("ready"),
            suspended: home.dir.join("suspended"),
            prompts: home.dir.join("prompts"),
        }
    }

    /// Where a target is kept while it is suspended.
    pub fn suspended(&self, target: &str) -> PathBuf {
        self.suspended
            .join(file_name(target))
            .with_extension(EXTENSION)
    }

    /// The folder of a target's cached prompts.
    pub fn prompts_of(&self, target: &str) -> PathBuf {
        self.prompts.join(file_name(target))
    }

    /// Removes the cached prompts of some tenants, and the suspended VMs that have served one of them.
    pub fn remove_tenants(&self, is_dropped: impl Fn(&Tenant) -> bool) -> Result<(), Error> {
        for path in files_in(&self.suspended, EXTENSION) {
            let contents = Snapshot::open(&path)
                .ok()
                .and_then(|it| it.manifest.state?.contents);
            if contents.is_some_and(|it| it.tenants.iter().any(&is_dropped)) {
                files::remove(&path)?;
            }
        }
        prompts::remove_tenants(&self.prompts, is_dropped)
    }

    pub fn all_suspended(&self) -> Vec<Manifest> {
        let open = |path: PathBuf| Some(Snapshot::open(&path).ok()?.manifest);
        files_in(&self.suspended, EXTENSION)
            .filter_map(open)
            .collect()
    }

    /// Removes the drafts whose writers were killed.
    pub fn sweep_drafts(&self) -> Result<Vec<Freed>, Error> {
        let mut freed = sweep(&self.boot_folder)?;
        freed.extend(sweep(&self.suspended)?);
        Ok(freed)
    }

    /// Gives `file` its name, and keeps to `budget`.
    pub fn insert(&self, file: NamedTempFile, path: &Path, budget: u64) -> Result<(), Error> {
        file.persist(path)
            .map_err(|failure| failure.error)
            .at("create", path)?;
        self.shrink_to(budget)
    }

    /// Evicts the least recently used snapshots and prompts that are past `budget`.
    pub fn shrink_to(&self, budget: u64) -> Result<(), Error> {
        let dated = |path: PathBuf| {
            let status = path.metadata().ok()?;
            Some((status.modified().ok()?, status.len(), path))
        };
        let folders = files::children(&self.prompts)?;
        let prompts = folders
            .iter()
            .flat_map(|it| files_in(it, prompts::EXTENSION));
        let mut all: Vec<_> = self.all().chain(prompts).filter_map(dated).collect();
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
        freed.extend(prompts::prune(&self.prompts)?);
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
        files_in(&self.boot_folder, EXTENSION).chain(files_in(&self.suspended, EXTENSION))
    }
}

fn file_name(target: &str) -> String {
    CacheKey::default()
        .bytes(target.to_ascii_lowercase())
        .name()
}

fn files_in(folder: &Path, extension: &str) -> impl Iterator<Item = PathBuf> {
    let paths = files::children(folder).unwrap_or_default().into_iter();
    paths.filter(move |path| path.extension().is_some_and(|it| it == extension))
}
