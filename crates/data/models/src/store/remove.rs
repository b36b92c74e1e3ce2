//! Removes models and unused blobs. Only files in the store's own folders are deleted.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use files::{Freed, Lock};

use super::record::Record;
use super::{Store, registry};
use crate::Error;
use crate::hub::Reference;

/// A model that is no longer stored.
#[derive(Debug)]
pub struct Removal {
    pub name: String,
    /// The model's files, whether or not they were deleted.
    pub files: Vec<PathBuf>,
    pub freed_bytes: u64,
}

impl Store {
    /// The name under which `model` is stored, even if its files are lost.
    ///
    /// A reference or a path never stands for a name that the user chose, as there may be several.
    pub fn stored_name(&self, model: &str) -> Result<String, Error> {
        let reference = Reference::parse(model);
        let artifact = registry::parse(model).ok().flatten();
        let name = match (&reference, &artifact) {
            (Some(reference), _) => reference.to_string(),
            (_, Some(artifact)) => registry::name_of_artifact(artifact),
            _ => model.into(),
        };
        match self.named(&name) {
            Ok(Some(record)) => return Ok(record.name),
            Err(Error::Files(files::Error::Damaged { .. })) => return Ok(name),
            result => result?,
        };
        let path = fs::canonicalize(model).ok();
        let mut names = Vec::new();
        for record in self.records().into_iter().flatten() {
            let pulled_as = reference.as_ref().and_then(|it| record.pulled_as(it));
            if pulled_as.as_ref() == Some(&record.name) {
                return Ok(record.name);
            }
            let has_file = |path: &PathBuf| record.is_from(path, &self.layout);
            let origin = record.origin.as_ref().zip(artifact.as_ref());
            let is_pulled = pulled_as.is_some() || origin.is_some_and(|(origin, it)| origin.is(it));
            if is_pulled || path.as_ref().is_some_and(has_file) {
                names.push(record.name);
            }
        }
        let given = model.to_owned();
        names.sort();
        Err(if names.is_empty() {
            Error::NotStored(given)
        } else {
            Error::StoredAs { given, names }
        })
    }

    /// Removes a model's record, and its blobs unless another model has them or they are `kept`.
    pub fn remove(&self, model: &str, kept: &[PathBuf]) -> Result<Removal, Error> {
        let name = self.stored_name(model)?;
        let _lock = self.lock()?;
        let (mut files, mut unused) = (Vec::new(), Vec::new());
        if let Some(record) = self.replaceable(&name)? {
            files = record.paths(&self.layout);
            unused = self.orphans(|other| other.name != record.name)?;
            unused.retain(|blob| files.contains(blob) && !kept.contains(blob));
        }

        let lock_blob =
            |blob: &PathBuf| Lock::try_exclusive(blob)?.ok_or(Error::InUse(name.clone()));
        let _exclusive: Vec<_> = unused.iter().map(lock_blob).collect::<Result<_, _>>()?;
        files::remove(&self.layout.record(&name))?;
        let freed = unused.iter().map(|blob| files::remove(blob));
        Ok(Removal {
            freed_bytes: freed.sum::<Result<_, _>>()?,
            name,
            files,
        })
    }

    /// Deletes unused blobs and the remains of failed pulls, except files in use or `kept`.
    pub fn prune<E: From<Error> + From<files::Error>>(
        &self,
        kept: impl FnOnce() -> Result<Vec<PathBuf>, E>,
    ) -> Result<Vec<Freed>, E> {
        let mut freed = Vec::new();
        let mut delete = |kind, path: PathBuf| {
            files::remove(&path).map(|bytes| freed.push(Freed { kind, bytes, path }))
        };
        // Staging folders go first, as that may free the space for a lock file.
        for (folder, lock) in self.layout.all_staging()? {
            if let Some(_lock) = Lock::try_acquire(&lock)? {
                delete("download", folder)?;
            }
        }
        let _lock = self.lock()?;
        let mut unused = Vec::new();
        for blob in self.orphans(|_| true)? {
            unused.extend(Lock::try_exclusive(&blob)?.map(|lock| (blob, lock)));
        }
        // Only now, as a command unlocks a new blob after it has recorded it.
        let kept = kept()?;
        for (blob, _lock) in unused.into_iter().filter(|(blob, _)| !kept.contains(blob)) {
            delete("blob", blob)?;
        }
        Ok(freed)
    }

    /// The real paths of the blobs that no record names, among the records that `counts` accepts.
    fn orphans(&self, counts: impl Fn(&Record) -> bool) -> Result<Vec<PathBuf>, Error> {
        let mut named = BTreeSet::new();
        for record in self.records() {
            // A record that we cannot read may name any blob.
            let record = record?;
            if counts(&record) {
                named.extend(record.paths(&self.layout));
            }
        }
        let mut blobs = self.layout.all_blobs()?;
        blobs.retain(|blob| !named.contains(blob));
        Ok(blobs)
    }
}
