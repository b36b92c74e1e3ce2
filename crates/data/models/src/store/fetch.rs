//! Turns a reference into files for the store, by downloading a GGUF or by making one.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use files::{At, Lock};
use tempfile::TempDir;

use super::layout::Layout;
use super::record::{Location, Record};
use super::source::Source;
use super::{Quantize, converted};
use crate::convert::Conversion;
use crate::gguf::{self, Header};
use crate::hub::{self, Choice, FileInfo, Hub, Reference, RemoteFile, Repository};
use crate::{Error, Model, Origin};

/// A complete, checked model that is not yet in the store.
pub(super) struct Fetched {
    record: Record,
    blobs: Vec<Blob>,
    _work_dir: Option<TempDir>,
}

/// One file of a fetched model: a new file in the staging folder, or an existing blob, locked.
struct Blob {
    path: PathBuf,
    sha256: String,
    lock: Option<Lock>,
}

/// Fetches a model. The caller holds the repository's lock. A failure keeps the downloads.
pub(super) fn model(
    layout: &Layout,
    hub: &Hub,
    reference: &Reference,
    quantize: &Quantize<'_>,
) -> Result<Fetched, Error> {
    let fetch = Fetch {
        layout,
        repository: Repository::open(hub, &reference.repository)?,
        staging: layout.staging(&reference.repository),
    };
    let (model, blobs, work_dir) = match Source::of(&fetch.repository, reference.tag.as_deref())? {
        Source::Gguf(choice) => fetch.download(&choice)?,
        Source::Checkpoint(conversion, files) => fetch.convert(&conversion, &files, quantize)?,
    };
    fetch.repository.warn_of_unchecked();
    let locations = blobs.iter().map(|it| Location::Sha256(it.sha256.clone()));
    let mut record = Record::new(&model, locations)?;
    record.untagged = reference.tag.is_none() && !model.name.ends_with(reference.tag());
    Ok(Fetched {
        record,
        blobs,
        _work_dir: work_dir,
    })
}

impl Fetched {
    /// The model in a file that has been made from a local folder.
    pub(super) fn of_converted(
        name: &str,
        path: PathBuf,
        work_dir: TempDir,
    ) -> Result<Self, Error> {
        let model = Model::inspect(name, std::slice::from_ref(&path))?;
        let blob = Blob::new(path, None)?;
        Ok(Self {
            record: Record::new(&model, [Location::Sha256(blob.sha256.clone())])?,
            blobs: vec![blob],
            _work_dir: Some(work_dir),
        })
    }

    /// Moves the new files into `blobs`. The caller holds the store's lock, and saves the record.
    pub(super) fn move_to_blobs(self, layout: &Layout) -> Result<Record, Error> {
        for Blob { path, sha256, .. } in self.blobs.iter().filter(|blob| blob.lock.is_none()) {
            fs::set_permissions(path, Permissions::from_mode(0o444)).at("protect", path)?;
            files::rename_durably(path, &layout.blob(sha256))?;
        }
        Ok(self.record)
    }
}

impl Blob {
    fn new(path: PathBuf, known_hash: Option<String>) -> Result<Self, Error> {
        Ok(Self {
            sha256: known_hash.map_or_else(|| files::sha256(&path), Ok)?,
            path,
            lock: None,
        })
    }
}

struct Fetch<'a> {
    layout: &'a Layout,
    repository: Repository<'a>,
    staging: PathBuf,
}

/// A model, each of its files, and the folder that they were made in.
type FetchResult = Result<(Model, Vec<Blob>, Option<TempDir>), Error>;

impl Fetch<'_> {
    fn download(&self, choice: &Choice) -> FetchResult {
        let wanted = choice.shards.iter().copied().chain(choice.projector);
        let wanted: Vec<_> = wanted.collect();
        let info = self.info(&wanted)?;
        let stored: Vec<_> = info.iter().map(|file| self.stored(file)).collect();
        let absent = wanted
            .iter()
            .zip(&stored)
            .filter(|(_, blob)| blob.is_none());
        let bytes = self.repository.total_bytes(absent.map(|(file, _)| *file))?;
        check_space(self.layout, &self.repository.name, bytes)?;

        let mut blobs = Vec::new();
        for ((file, info), blob) in wanted.iter().zip(info).zip(stored) {
            let new = || Blob::new(self.save(file)?, info.sha256().map(str::to_owned));
            blobs.push(blob.map_or_else(new, Ok)?);
        }
        let paths: Vec<_> = blobs.iter().map(|blob| blob.path.clone()).collect();
        let (shards, projector) = paths.split_at(choice.shards.len());
        let model = self
            .inspect(&choice.tag, shards)
            .and_then(|model| match projector {
                [path] => model.with_projector(path),
                _ => Ok(model),
            });
        // The name of a staged copy would mean nothing to the user.
        let model = model.map_err(|mut error| {
            if let Error::Gguf(gguf::Error { path, .. })
            | Error::NoModel { path, .. }
            | Error::Shard { path, .. }
            | Error::NoProjector(path) = &mut error
                && let Some(index) = paths.iter().position(|staged| staged == path)
            {
                *path = Path::new(&self.repository.name).join(&wanted[index].path);
            }
            error
        })?;
        Ok((model, blobs, None))
    }

    fn info<'f>(&self, files: &[&'f RemoteFile]) -> Result<Vec<&'f FileInfo>, hub::Error> {
        let info = files.iter().map(|file| self.repository.info(file));
        info.collect()
    }

    /// The existing blob for a file, which another tag or repository may have brought.
    fn stored(&self, file: &FileInfo) -> Option<Blob> {
        let sha256 = file.sha256()?.to_owned();
        let path = self.layout.blob(&sha256);
        let lock = Some(Lock::share(&path).ok()??);
        let whole = files::size(&path).ok()? == file.bytes && Header::read(&path).is_ok();
        whole.then_some(Blob { path, sha256, lock })
    }

    fn convert(
        &self,
        conversion: &Conversion,
        files: &[&RemoteFile],
        quantize: &Quantize<'_>,
    ) -> FetchResult {
        let name = &self.repository.name;
        let bytes = self.repository.total_bytes(files.iter().copied())?;
        check_space(self.layout, name, conversion.disk_bytes(bytes))?;
        let save = |file: &&RemoteFile| Ok((file.path.clone(), self.save(file)?));
        let shards: Vec<_> = files.iter().map(save).collect::<Result<_, Error>>()?;
        let (path, work_dir) = converted::make(name, conversion, &shards, &self.staging, quantize)?;
        let model = self.inspect(&conversion.tag, std::slice::from_ref(&path))?;
        for (_, shard) in shards {
            files::remove(&shard)?;
        }
        Ok((model, vec![Blob::new(path, None)?], Some(work_dir)))
    }

    fn save(&self, file: &RemoteFile) -> Result<PathBuf, Error> {
        Ok(self
            .repository
            .save(file, &self.staging.join("downloads"))?)
    }

    fn inspect(&self, tag: &str, shards: &[PathBuf]) -> Result<Model, Error> {
        let origin = Origin {
            repository: self.repository.name.clone(),
            revision: self.repository.revision.clone(),
            tag: tag.to_owned(),
        };
        Ok(Model {
            origin: Some(origin),
            ..Model::inspect(&self.name(tag), shards)?
        })
    }

    fn name(&self, tag: &str) -> String {
        format!("{}:{tag}", self.repository.name)
    }
}

/// Checks the free disk space for `bytes`, less what earlier pulls of `repository` have downloaded.
pub(super) fn check_space(layout: &Layout, repository: &str, bytes: u64) -> Result<(), Error> {
    let needed = bytes.saturating_sub(files::size(&layout.staging(repository))?);
    Ok(files::check_space(layout.root(), needed)?)
}
