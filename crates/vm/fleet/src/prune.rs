//! Frees disk space in a home's store, and in a cache that other homes may share.
//!
//! What a process is using or making has a lock on it, and stays. [`needed`] adds what must
//! also stay while nothing runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use engine::{Cache, Engine};
use files::Freed;
use home::{Home, Record, Target};
use models::Removal;
use vmm::weights;

use crate::{Error, SnapshotCache, tags};

/// Removes a stored model, and the repacked copies and automatic snapshots that only it needed.
pub fn remove_model(home: &Home, model: &str) -> Result<Removal, Error> {
    let mut removal = home.store.remove(model, &files_of(records(home)?))?;
    let snapshots = SnapshotCache::new(home);
    removal.freed_bytes += files::remove(&snapshots.suspended(&removal.name))?;
    removal.freed_bytes += files::remove(&snapshots.prompts_of(&removal.name))?;
    removal.freed_bytes += snapshots.prune()?.iter().map(|it| it.bytes).sum::<u64>();
    if let Some(engine) = Engine::cached(&home.cache) {
        let folder = |file: &PathBuf| weights::versions(&home.cache, &engine, file);
        let freed = sweep_packs(removal.files.iter().map(folder), &needed(home)?)?;
        removal.freed_bytes += freed.iter().map(|it| it.bytes).sum::<u64>();
    }
    Ok(removal)
}

pub fn prune(home: &Home) -> Result<Vec<Freed>, Error> {
    // `rm` names what it deletes, and `prune` does not, so this also keeps what `vm undo` needs.
    let with_previous = |record: Record| {
        let previous = record.previous.clone().map(|it| it.relocate(home));
        previous.into_iter().chain([record])
    };
    let mut freed =
        (home.store).prune(|| Ok::<_, Error>(files_of(records(home)?.flat_map(with_previous))))?;
    freed.extend(tags::sweep_drafts(home)?);
    freed.extend(SnapshotCache::new(home).prune()?);
    freed.extend(tags::sweep_disks(home)?);
    freed.extend(synthetic::prune(&home.cache)?);
    let needed = needed(home)?;
    let packs = files::children(&home.cache.path(weights::PACKS))?;
    freed.extend(sweep_packs(packs, &needed)?);
    freed.extend(home.cache.prune(&needed)?);
    for link in files::children(&home.links_folder())? {
        if link.is_symlink() && matches!(link.try_exists(), Ok(false)) {
            files::remove(&link)?;
        }
    }
    Ok(freed)
}

/// The files of `records`, whether or not the store lists them.
fn files_of(records: impl IntoIterator<Item = Record>) -> Vec<PathBuf> {
    let files = |record| Vec::from_iter(Target::from(record).files().map(|(path, _)| path.into()));
    records.into_iter().flat_map(files).collect()
}

/// The records of the named VMs and of their snapshots.
fn records(home: &Home) -> Result<impl Iterator<Item = Record>, Error> {
    Ok(tags::all_records(home)?
        .into_iter()
        .map(|(_, record)| record))
}

/// The entries of the cache that this home or another would use at its next start.
fn needed(home: &Home) -> Result<BTreeSet<PathBuf>, Error> {
    let mut needed = home.cache.current()?;
    for dir in files::children(&home.links_folder())?
        .into_iter()
        .chain([home.dir.clone()])
    {
        let other = Home::new(dir, home.cache.path(""));
        let stored = other.store.list().into_iter().map(|model| (model, None));
        // Our own home's damage has been reported by now, and another's is not ours to mend.
        let named = tags::all_records(&other).unwrap_or_default().into_iter();
        let named = named.flat_map(|(_, it)| {
            let models = [it.model]
                .into_iter()
                .chain(it.environment.draft.map(|it| it.model));
            models.map(move |model| (model, it.settings.engine.clone()))
        });
        for (model, prebuilt) in stored.chain(named) {
            let engine = match &prebuilt {
                Some(dir) => Engine::prebuilt(dir).ok(),
                None => Engine::cached(&home.cache),
            };
            let Some(engine) = engine else { continue };
            if prebuilt.is_some() {
                needed.extend(home.cache.images(&engine)?);
                // It may be one of the cache's, by another path.
                let name = engine.dir().file_name().unwrap_or_default();
                needed.insert(home.cache.path("engines").join(name));
            }
            // One that another process has just removed needs nothing.
            let packs = |shard: &PathBuf| weights::packs(&home.cache, &engine, shard);
            needed.extend(model.shards.iter().flat_map(packs));
        }
    }
    Ok(needed)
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
        drop(std::fs::remove_dir(folder));
    }
    Ok(freed)
}
