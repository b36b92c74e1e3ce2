//! Which of a repository's files a tag means: GGUFs to download, or a checkpoint to convert.

use crate::Error;
use crate::convert::{self, ConfigFiles, Conversion};
use crate::hub::{self, Choice, RemoteFile, Repository};
use crate::model::check_shard_count;

pub(super) enum Source<'a> {
    Gguf(Choice<'a>),
    /// A conversion, and the files of its weights.
    Checkpoint(Box<Conversion>, Vec<&'a RemoteFile>),
}

impl<'a> Source<'a> {
    /// Chooses by the names of the files, and by a checkpoint's config files. It reads no weights.
    pub(super) fn of(repository: &'a Repository, tag: Option<&str>) -> Result<Self, Error> {
        let Repository { name, files, .. } = repository;
        let convertible = files.iter().any(|file| file.path.ends_with(".safetensors"));
        match hub::choose(name, files, tag) {
            Ok(choice) => {
                let name = format!("{name}:{}", choice.tag);
                check_shard_count(&name, choice.shards.len() as u64)?;
                Ok(Self::Gguf(choice))
            }
            Err(hub::Error::NoWeights(_)) if convertible => Self::checkpoint(repository, tag),
            Err(no_tag @ hub::Error::NoSuchTag { .. }) if convertible => {
                // If it cannot be converted, the list of the repository's GGUF files is the better advice.
                Self::checkpoint(repository, tag).map_err(|error| match error {
                    Error::Convert { .. } => no_tag.into(),
                    error => error,
                })
            }
            Err(error) => Err(error.into()),
        }
    }

    fn checkpoint(repository: &'a Repository, tag: Option<&str>) -> Result<Self, Error> {
        let failure = |cause| Error::convert(&repository.name, cause);
        let configs = ConfigFiles::gather(|name| {
            let file = repository.file(name);
            file.map(|file| repository.read(file)).transpose()
        })?;
        let conversion = Conversion::new(&repository.name, tag, configs).map_err(failure)?;
        let listed = |name: &String| {
            let missing = || failure(convert::Error::MissingFile(name.clone()));
            repository.file(name).ok_or_else(missing)
        };
        let files = conversion.shards.iter().map(listed);
        let files = files.collect::<Result<_, _>>()?;
        Ok(Self::Checkpoint(conversion.into(), files))
    }
}
