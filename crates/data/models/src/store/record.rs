//! The stored description of one named model.
//!
//! Readers ignore fields that they do not know, so adding a field needs no new version.

use std::fs;
use std::io::ErrorKind;
use std::ops::Not;
use std::path::{Path, PathBuf};

use files::{At, Format};
use serde::{Deserialize, Serialize};

use super::Imported;
use super::layout::Layout;
use crate::gguf::Header;
use crate::hub::Reference;
use crate::{Error, Model, Origin, Task};

const FORMAT: Format = Format {
    version: 1,
    remedy: "delete it, or pull the model again",
};
const WEIGHTS: &str = "weights";
const PROJECTOR: &str = "projector";

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Record {
    version: u32,
    pub(super) name: String,
    architecture: String,
    quantization: String,
    #[serde(default)]
    pub(super) task: Task,
    pub(super) origin: Option<Origin>,
    /// Whether a pull of the repository without a tag chose this model.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) untagged: bool,
    /// The user's file that the model was copied from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) source: Option<PathBuf>,
    /// The shards of the weights, in order, and whatever else the model needs.
    files: Vec<File>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct File {
    /// `weights`, or another role. It is a string, so that an unknown role is not read as damage.
    role: String,
    bytes: u64,
    #[serde(flatten)]
    location: Location,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Location {
    /// A blob of the store.
    Sha256(String),
    /// A file of the user's, which the store never changes. Release 0.1.0 wrote these.
    Path(PathBuf),
}

impl Record {
    /// A model's record. `locations` says where each of its [files](Model::files) is kept.
    pub(super) fn new(
        model: &Model,
        locations: impl IntoIterator<Item = Location>,
    ) -> Result<Self, Error> {
        let roles = model.shards.iter().map(|_| WEIGHTS).chain([PROJECTOR]);
        let files = model.files().zip(roles).zip(locations);
        Ok(Self {
            version: FORMAT.version,
            name: model.name.clone(),
            architecture: model.architecture.clone(),
            quantization: model.quantization.clone(),
            task: model.task,
            origin: model.origin.clone(),
            untagged: false,
            source: None,
            files: files
                .map(|((path, role), location)| File::new(path, role, location))
                .collect::<Result<_, _>>()?,
        })
    }

    /// Whether the model has the file at this real path, or was copied from it.
    pub(super) fn is_from(&self, path: &Path, layout: &Layout) -> bool {
        self.source.as_deref() == Some(path) || self.paths(layout).iter().any(|it| it == path)
    }

    /// The projector's path, if that file is still there.
    pub(super) fn projector(&self, layout: &Layout) -> Option<PathBuf> {
        let file = self.files.iter().find(|file| file.role == PROJECTOR)?;
        self.locate(file, layout).ok().map(|(path, _)| path)
    }

    pub(super) fn set_projector(&mut self, blob: &Imported) -> Result<(), Error> {
        let location = Location::Sha256(blob.sha256.clone());
        let file = File::new(&blob.path, PROJECTOR, location)?;
        self.files.retain(|file| file.role != PROJECTOR);
        self.files.push(file);
        Ok(())
    }

    pub(super) fn load(path: &Path) -> Result<Option<Self>, Error> {
        let has_weights = |record: &Self| {
            record
                .files
                .first()
                .is_some_and(|file| file.role == WEIGHTS)
        };
        match FORMAT.read(path)? {
            Some(record) if !has_weights(&record) => {
                Err(FORMAT.damaged(path, "it names no weights").into())
            }
            record => Ok(record),
        }
    }

    pub(super) fn save(&self, layout: &Layout) -> Result<(), Error> {
        let json = serde_json::to_string_pretty(self).expect("a model's paths are UTF-8");
        Ok(files::write_atomic(layout.record(&self.name), json + "\n")?)
    }

    /// The name that a pull of `reference` gives, if this model came from such a pull.
    pub(super) fn pulled_as(&self, reference: &Reference) -> Option<String> {
        let Origin {
            repository, tag, ..
        } = self.origin.as_ref()?;
        let same_tag = tag == reference.tag() || (self.untagged && reference.tag.is_none());
        (same_tag && repository.eq_ignore_ascii_case(&reference.repository))
            .then(|| format!("{repository}:{tag}"))
    }

    /// The real paths of the record's files that still exist.
    pub(super) fn paths(&self, layout: &Layout) -> Vec<PathBuf> {
        let paths = self.files.iter().map(|file| file.path(layout));
        paths.flat_map(fs::canonicalize).collect()
    }

    /// Whether a pull has nothing to mend.
    pub(super) fn is_usable(&self, layout: &Layout) -> Result<bool, Error> {
        match self.model(layout) {
            Err(Error::Lost { .. }) => Ok(false),
            // No start gets as far as to check the contents of a file whose header is damaged.
            model => Ok(model?.files().all(|file| Header::read(file).is_ok())),
        }
    }

    /// The model, if its files are still there.
    pub(super) fn model(&self, layout: &Layout) -> Result<Model, Error> {
        let (mut shards, mut projector, mut replaced) = (Vec::new(), None, false);
        for file in &self.files {
            let (path, bytes) = self.locate(file, layout)?;
            replaced |= bytes != file.bytes;
            match file.role.as_str() {
                WEIGHTS => shards.push(path),
                PROJECTOR => projector = Some(path),
                role => {
                    let (name, role) = (self.name.clone(), role.to_owned());
                    return Err(Error::UnknownRole { name, role });
                }
            }
        }
        if replaced {
            let mut model = Model::inspect(&self.name, &shards)?;
            model.origin.clone_from(&self.origin);
            return match projector {
                Some(path) => model.with_projector(&path),
                None => Ok(model),
            };
        }
        Ok(Model {
            name: self.name.clone(),
            path: shards[0].clone(),
            bytes: self.files.iter().map(|file| file.bytes).sum(),
            architecture: self.architecture.clone(),
            quantization: self.quantization.clone(),
            task: self.task,
            shards,
            projector,
            origin: self.origin.clone(),
        })
    }

    /// A file's real path, and its size now.
    fn locate(&self, file: &File, layout: &Layout) -> Result<(PathBuf, u64), Error> {
        let path = file.path(layout);
        match fs::metadata(&path) {
            // Users may replace their own files.
            Ok(status)
                if status.len() == file.bytes || matches!(file.location, Location::Path(_)) =>
            {
                Ok((fs::canonicalize(&path).at("find", &path)?, status.len()))
            }
            Err(cause) if cause.kind() != ErrorKind::NotFound => Ok(Err(cause).at("read", path)?),
            _ => Err(Error::Lost {
                name: self.name.clone(),
                path,
            }),
        }
    }
}

impl File {
    fn new(path: &Path, role: &str, location: Location) -> Result<Self, Error> {
        Ok(Self {
            role: role.to_owned(),
            bytes: files::size(path)?,
            location,
        })
    }

    fn path(&self, layout: &Layout) -> PathBuf {
        match &self.location {
            Location::Sha256(hash) => layout.blob(hash),
            Location::Path(path) => path.clone(),
        }
    }
}
