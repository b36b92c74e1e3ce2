//! Frees disk space in a home's store, and in a cache that other homes may share.
//!
//! What a process is using or making has a lock on it, and stays. [`Home::needed`] adds what must
//! also stay while nothing runs.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use engine::{Cache, Engine, Key};
use files::{At, Freed};
use models::Removal;

use crate::drivers::lume;
use crate::named::{self, Registry};
use crate::snapshot::SnapshotCache;
use crate::{Error, Home, weights};

/// The folder of the cache that has a link to each home that has used it.
const HOMES: &str = "homes";

impl Home {
    /// Fails if a named VM or a snapshot needs the model that is stored under this name.
    pub fn check_unneeded(&self, model: &str) -> Result<(), Error> {
        let mut all = Registry::new(self).environments()?.into_iter();
        match all.find(|(_, record)| record.model.name.eq_ignore_ascii_case(model)) {
            Some((vm, _)) => Err(named::Error::Needs {
                vm,
                model: model.into(),
            }
            .into()),
            None => Ok(()),
        }
    }

    /// Removes a stored model, and the repacked copies and automatic snapshots that only it needed.
    pub fn remove(&self, model: &str) -> Result<Removal, Error> {
        let mut removal = self.store.remove(model, &self.pinned_files()?)?;
        let shelf = SnapshotCache::new(self, 0);
        removal.freed_bytes += files::remove(&shelf.suspended(&removal.name))?;
        removal.freed_bytes += shelf.prune()?.iter().map(|it| it.bytes).sum::<u64>();
        if let Some(engine) = Engine::cached(&self.cache) {
            let folder = |file: &PathBuf| weights::versions(&self.cache, &engine, file);
            let freed = sweep_packs(removal.files.iter().map(folder), &self.needed()?)?;
            removal.freed_bytes += freed.iter().map(|it| it.bytes).sum::<u64>();
        }
        Ok(removal)
    }

    pub fn prune(&self) -> Result<Vec<Freed>, Error> {
        let mut freed = self.store.prune(&self.pinned_files()?)?;
        freed.extend(Registry::new(self).prune()?);
        freed.extend(SnapshotCache::new(self, 0).prune()?);
        freed.extend(lume::sweep(self)?);
        let needed = self.needed()?;
        let packs = files::children(&self.cache.path(weights::PACKS))?;
        freed.extend(sweep_packs(packs, &needed)?);
        freed.extend(self.cache.prune(&needed)?);
        for link in files::children(&self.cache.path(HOMES))? {
            if link.is_symlink() && matches!(link.try_exists(), Ok(false)) {
                files::remove(&link)?;
            }
        }
        Ok(freed)
    }

    /// The model files that named VMs and their snapshots need, whether or not the store lists them.
    fn pinned_files(&self) -> Result<Vec<PathBuf>, Error> {
        let all = Registry::new(self).environments()?;
        Ok(all
            .iter()
            .flat_map(|(_, record)| record.model.files())
            .map(Into::into)
            .collect())
    }

    /// The entries of the cache that this home or another would use at its next start.
    fn needed(&self) -> Result<BTreeSet<PathBuf>, Error> {
        let mut needed = self.cache.current()?;
        for home in files::children(&self.cache.path(HOMES))?
            .into_iter()
            .chain([self.dir.clone()])
        {
            let home = Self::new(home, self.cache.path(""));
            let stored = home.store.list().into_iter().map(|model| (model, None));
            // Our own home's damage has been reported by now, and another's is not ours to mend.
            let named = Registry::new(&home)
                .environments()
                .unwrap_or_default()
                .into_iter();
            for (model, prebuilt) in
                stored.chain(named.map(|(_, it)| (it.model, it.settings.engine)))
            {
                let engine = match &prebuilt {
                    Some(dir) => Engine::prebuilt(dir).ok(),
                    None => Engine::cached(&self.cache),
                };
                let Some(engine) = engine else { continue };
                if prebuilt.is_some() {
                    needed.extend(self.cache.images(&engine)?);
                    // It may be one of the cache's, by another path.
                    let name = engine.dir().file_name().unwrap_or_default();
                    needed.insert(self.cache.path("engines").join(name));
                }
                // One that another process has just removed needs nothing.
                let packs = |shard: &PathBuf| weights::packs(&self.cache, &engine, shard);
                needed.extend(model.shards.iter().flat_map(packs));
            }
        }
        Ok(needed)
    }

    /// Lets a prune in another home know of this one.
    pub(crate) fn announce(&self) -> Result<(), Error> {
        let folder = self.cache.path(HOMES);
        let key = Key::default().bytes(self.dir.as_os_str().as_encoded_bytes());
        let link = folder.join(key.name());
        let made =
            fs::create_dir_all(&folder).and_then(|()| std::os::unix::fs::symlink(&self.dir, &link));
        if !link.is_symlink() {
            made.at("create", &link)?;
        }
        Ok(())
    }
}

fn sweep_packs(
    folders: impl IntoIterator<Item = PathBuf>,
    needed: &BTreeSet<PathBuf>,
) -> Result<Vec<Freed>, Error> {
    let mut freed = Vec::new();
    for folder in folders.into_iter().filter(|folder| folder.is_dir()) {
        freed.extend(Cache::sweep(&folder, "pack", |pack: &Path| {
            needed.contains(pack)
        })?);
        // Only if it is empty.
        drop(fs::remove_dir(folder));
    }
    Ok(freed)
}
