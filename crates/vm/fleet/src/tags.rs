//! What named VMs keep on disk beside their records: tagged snapshots, and macOS guests' disks.

use std::path::PathBuf;

use files::Freed;
use home::{Home, Record, Registry};
use serde::Serialize;
use vmm::SnapshotError;
use vmm::drivers::lume;
use vmm::snapshot::{self, Snapshot};

use crate::Error;

/// A row of `vm snapshots`.
#[derive(Debug, Serialize)]
pub struct Tag {
    pub tag: String,
    pub bytes: u64,
    /// Whether the snapshot has the guest's memory and the KV cache, and is not the record alone.
    pub state: bool,
    pub created: Option<String>,
    pub model: Option<String>,
    pub path: PathBuf,
    /// Why the file cannot be opened.
    pub error: Option<String>,
}

/// A VM's snapshots, the oldest first.
pub fn list(home: &Home, name: &str) -> Result<Vec<Tag>, Error> {
    let row = |path: PathBuf| {
        let tag = path
            .file_name()?
            .to_str()?
            .strip_suffix(".snapshot")?
            .to_owned();
        let (manifest, error) = match Snapshot::open(&path) {
            Ok(snapshot) => (Some(snapshot.manifest), None),
            Err(error) => (None, Some(error.to_string())),
        };
        Some(Tag {
            tag,
            bytes: files::size(&path).ok()?,
            state: manifest.as_ref().is_some_and(|it| it.state.is_some()),
            created: manifest.as_ref().map(|it| it.created.clone()),
            model: manifest.map(|it| it.model),
            path,
            error,
        })
    };
    let paths = files::children(&Registry::new(home).snapshots_folder(name))?;
    let mut rows: Vec<_> = paths.into_iter().filter_map(row).collect();
    rows.sort_by(|a, b| a.created.cmp(&b.created));
    Ok(rows)
}

/// The file of a snapshot that exists.
pub(crate) fn path(home: &Home, name: &str, tag: &str) -> Result<PathBuf, Error> {
    let path = Some(Registry::new(home).snapshot(name, tag)?).filter(|path| path.exists());
    path.ok_or(Error::UnknownTag {
        name: name.into(),
        tag: tag.into(),
    })
}

/// A snapshot, and its record.
pub fn open(home: &Home, name: &str, tag: &str) -> Result<(Record, Snapshot), Error> {
    let snapshot = Snapshot::open(&path(home, name, tag)?)?;
    let record = snapshot.manifest.record.clone();
    let record = record.ok_or_else(|| snapshot.damaged("it has no record"))?;
    Ok((record.relocate(home), snapshot))
}

/// The tag of a snapshot that `record`'s VM could be restored to, to be as it is now.
pub(crate) fn with_record(home: &Home, record: &Record) -> Result<Option<String>, Error> {
    let has_record = |tag: &Tag| {
        let saved = Snapshot::open(&tag.path)
            .ok()
            .and_then(|it| it.manifest.record);
        saved.is_some_and(|it| it.relocate(home).pins_the_same(record))
    };
    Ok(list(home, &record.name)?
        .into_iter()
        .rfind(has_record)
        .map(|it| it.tag))
}

/// The first free tag of `prefix` and a number, and its path.
pub(crate) fn next_free(home: &Home, name: &str, prefix: &str) -> Result<(String, PathBuf), Error> {
    let mut number = 0;
    loop {
        number += 1;
        let tag = format!("{prefix}-{number}");
        let path = Registry::new(home).snapshot(name, &tag)?;
        if !path.exists() {
            return Ok((tag, path));
        }
    }
}

/// Every record, each as `NAME` or `NAME@TAG`. A record that cannot be read may need anything, and
/// so is an error.
pub fn all_records(home: &Home) -> Result<Vec<(String, Record)>, Error> {
    let mut all = Vec::new();
    for record in Registry::new(home).list() {
        let record = record?;
        let name = record.name.clone();
        all.push((name.clone(), record));
        for Tag { tag, path, .. } in list(home, &name)? {
            let saved = match Snapshot::open(&path) {
                Ok(snapshot) => snapshot.manifest.record,
                Err(SnapshotError::Files(files::Error::Damaged { .. })) => None,
                Err(error) if path.exists() => return Err(error.into()),
                Err(_) => None,
            };
            all.extend(saved.map(|it| (format!("{name}@{tag}"), it.relocate(home))));
        }
    }
    Ok(all)
}

/// Fails if a named VM or a snapshot needs the model that is stored under this name.
pub fn check_unpinned(home: &Home, model: &str) -> Result<(), Error> {
    let needs_it = |(_, record): &(String, Record)| {
        let mut models = [&record.model]
            .into_iter()
            .chain(record.environment.draft_model());
        models.any(|it| it.name.eq_ignore_ascii_case(model))
    };
    let Some((vm, _)) = all_records(home)?.into_iter().find(needs_it) else {
        return Ok(());
    };
    let (model, remedy) = (model.into(), format!("first run `nearmetal vm rm {vm}`"));
    Err(Error::ModelInUse { vm, model, remedy })
}

/// Removes what killed commands left.
pub(crate) fn sweep_drafts(home: &Home) -> Result<Vec<Freed>, Error> {
    let (registry, mut freed) = (Registry::new(home), Vec::new());
    for name in registry
        .names()
        .iter()
        .filter(|name| home::check_name(name).is_ok())
    {
        let Some(_lock) = registry.try_lock(name)? else {
            continue;
        };
        let path = registry.folder(name);
        if registry.exists(name) {
            freed.extend(snapshot::sweep(&path)?);
            freed.extend(snapshot::sweep(&registry.snapshots_folder(name))?);
        } else {
            freed.push(Freed::remove("draft", path)?);
        }
    }
    Ok(freed)
}

/// Deletes the disks in Lume's store that no guest uses and no record names.
pub(crate) fn sweep_disks(home: &Home) -> Result<Vec<Freed>, vmm::Error> {
    let names = |(_, record): &(String, Record), disk: &str| {
        let mut records = [record].into_iter().chain(record.previous.as_deref());
        records.any(|it| it.disk.as_deref() == Some(disk))
    };
    lume::sweep(home, |disk| {
        all_records(home).map_or(true, |all| all.iter().any(|it| names(it, disk)))
    })
}
