//! A model that is ready to be served.

use std::fs;
use std::path::{Path, PathBuf};

use files::At;
use serde::{Deserialize, Serialize};

use crate::gguf::{Header, MAX_SHARDS, ShardName, Value};
use crate::{Error, Task};

const PROJECTOR: &str = "clip";

/// A model's files and what they hold. Its paths are absolute, and free of symbolic links.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Model {
    pub name: String,
    /// The first of `shards`, which has the metadata.
    pub path: PathBuf,
    /// The total size of the model's files.
    pub bytes: u64,
    pub architecture: String,
    pub quantization: String,
    pub task: Task,
    /// The files that hold the weights, in order. Most models have one.
    pub shards: Vec<PathBuf>,
    /// The multimodal projector, which turns an image or a sound into tokens.
    pub projector: Option<PathBuf>,
    /// Where the model was pulled from. `None` for a local file.
    pub origin: Option<Origin>,
}

/// The repository, commit and tag that a model was pulled from.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Origin {
    pub repository: String,
    pub revision: String,
    pub tag: String,
}

/// The real path of a file that has been checked to be a projector.
#[derive(Debug)]
pub struct Projector(pub PathBuf);

impl Model {
    /// The model in the GGUF at `path`. If that file is a shard, the others are in its folder.
    pub(crate) fn at(name: &str, path: &Path) -> Result<Self, Error> {
        let header = Header::read(path)?;
        match shard_count(&header) {
            1 => Self::describe(name, &header, &[path.to_owned()]),
            count => Self::inspect(name, &siblings(path, count)?),
        }
    }

    /// Checks that `shards` are whole GGUFs that make up one model, and describes it.
    pub(crate) fn inspect(name: &str, shards: &[PathBuf]) -> Result<Self, Error> {
        Self::describe(name, &joined_header(shards)?, shards)
    }

    fn describe(name: &str, header: &Header, shards: &[PathBuf]) -> Result<Self, Error> {
        let architecture = architecture(header).map_err(|what| Error::NoModel {
            path: shards[0].clone(),
            what,
        })?;
        let shards: Vec<_> = shards
            .iter()
            .map(|path| canonical(path))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            name: name.to_owned(),
            path: shards[0].clone(),
            bytes: shards
                .iter()
                .map(|path| files::size(path))
                .sum::<Result<_, _>>()?,
            architecture: architecture.to_owned(),
            quantization: header.quantization().unwrap_or("unknown").to_owned(),
            task: Task::of(header),
            shards,
            projector: None,
            origin: None,
        })
    }

    /// The same weights, with the projector at `path` in place of any other.
    pub(crate) fn with_projector(mut self, path: &Path) -> Result<Self, Error> {
        self.projector = Some(Projector::at(path)?.0);
        self.bytes = self.files().map(files::size).sum::<Result<_, _>>()?;
        Ok(self)
    }

    /// The shards, then the projector.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let files = self.shards.iter().chain(&self.projector);
        files.map(PathBuf::as_path)
    }

    /// Gives each of the [files](Self::files) the next of `paths`.
    pub fn move_files(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        for (file, path) in self.shards.iter_mut().chain(&mut self.projector).zip(paths) {
            *file = path;
        }
        self.path = self.shards.first().unwrap_or(&self.path).clone();
    }

    /// The metadata, with the tensors of all shards. A tensor's offset is into its own shard.
    pub fn header(&self) -> Result<Header, Error> {
        joined_header(&self.shards)
    }

    pub fn projector_bytes(&self) -> u64 {
        let size = self.projector.as_deref().map(files::size);
        size.and_then(Result::ok).unwrap_or(0)
    }
}

impl Projector {
    pub fn at(path: &Path) -> Result<Self, Error> {
        match Header::read(path)?.architecture() {
            Some(PROJECTOR) => canonical(path).map(Self),
            _ => Err(Error::NoProjector(path.to_owned())),
        }
    }
}

fn canonical(path: &Path) -> Result<PathBuf, Error> {
    let path = fs::canonicalize(path).at("find", path)?;
    match path.to_str() {
        Some(_) => Ok(path),
        None => Err(Error::PathEncoding(path)),
    }
}

fn shard_count(header: &Header) -> u64 {
    header.number("split.count").unwrap_or(1).max(1)
}

pub(crate) fn check_shard_count(name: &str, count: u64) -> Result<(), Error> {
    if count > MAX_SHARDS {
        let name = name.to_owned();
        return Err(Error::TooManyShards { name, count });
    }
    Ok(())
}

/// All `count` shards of the model that `path` is any one of.
fn siblings(path: &Path, count: u64) -> Result<Vec<PathBuf>, Error> {
    let text = path.to_str();
    let text = text.ok_or_else(|| Error::PathEncoding(path.to_owned()))?;
    check_shard_count(text, count)?;
    let Some(name) = ShardName::parse(text).filter(|name| name.count == count) else {
        return Err(Error::Shard {
            path: path.to_owned(),
            reason: format!("is one of {count} shards, but its name has no `-of-{count:05}.gguf`"),
        });
    };
    let present = |name: ShardName| match PathBuf::from(name.to_string()) {
        path if path.exists() => Ok(path),
        path => Err(Error::MissingShard {
            path,
            number: name.number,
            count,
        }),
    };
    ShardName::all(name.prefix, count).map(present).collect()
}

fn joined_header(shards: &[PathBuf]) -> Result<Header, Error> {
    join_headers(shards, |index| Ok(Header::read(&shards[index])?))
}

/// Checks that the headers of `shards`, which `read` gives by index, make up one model, and joins them.
pub(crate) fn join_headers(
    shards: &[PathBuf],
    read: impl Fn(usize) -> Result<Header, Error>,
) -> Result<Header, Error> {
    let bad_shard = |index: usize, reason| Error::Shard {
        path: shards[index].clone(),
        reason,
    };
    let read = |index: usize| {
        let header = read(index)?;
        let number = header.number("split.no").unwrap_or(0).saturating_add(1);
        let (count, expected) = (shard_count(&header), shards.len());
        if (number, count) != (index as u64 + 1, expected as u64) {
            let reason = format!(
                "is shard {number} of {count}, not {} of {expected}",
                index + 1
            );
            return Err(bad_shard(index, reason));
        }
        Ok(header)
    };
    let mut header = read(0)?;
    for index in 1..shards.len() {
        header.tensors.extend(read(index)?.tensors);
    }
    let found = header.tensors.len() as u64;
    match header.number("split.tensors.count") {
        Some(declared) if shards.len() > 1 && declared != found => Err(bad_shard(
            0,
            format!("and its other shards hold {found} tensors, not {declared}"),
        )),
        _ => Ok(header),
    }
}

/// The architecture of a model, or else what kind of GGUF this is.
pub(crate) fn architecture(header: &Header) -> Result<&str, &'static str> {
    let kind = header.metadata.get("general.type").and_then(Value::as_str);
    match (header.architecture(), kind) {
        (_, Some("adapter")) => Err("an adapter"),
        (Some(PROJECTOR), _) => Err("a vision projector"),
        _ if header.tensors.is_empty() => Err("a GGUF without tensors"),
        (None, _) => Err("a GGUF without an architecture"),
        (Some(architecture), _) => Ok(architecture),
    }
}
