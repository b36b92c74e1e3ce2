//! What a pull would store, told from the headers of a repository's files. Nothing is written.

use std::path::{Path, PathBuf};

use super::source::Source;
use super::{Resolved, Store};
use crate::convert::{Conversion, ShardHeader};
use crate::gguf::{self, ErrorKind, Header};
use crate::hub::{Choice, RemoteFile, Repository};
use crate::model::{architecture, join_headers};
use crate::{Error, Task};

/// The first read of a file. Each further read doubles what there is.
const FIRST_READ_BYTES: u64 = 256 << 10;

/// A model that has not been pulled.
#[derive(Debug)]
pub struct Preview {
    pub name: String,
    /// The metadata, with the tensors of all shards. Their types are those before `quantize_to`.
    pub header: Header,
    /// The size of the files that `header` describes, and of the projector.
    pub bytes: u64,
    pub projector_bytes: u64,
    /// The type that a pull would quantise the tensors to.
    pub quantize_to: Option<&'static str>,
    pub download_bytes: u64,
    /// The most disk space that the pull takes while it runs.
    pub disk_bytes: u64,
}

impl Preview {
    pub fn quantization(&self) -> &'static str {
        let name = self.quantize_to.or(self.header.quantization());
        name.unwrap_or("unknown")
    }

    pub fn task(&self) -> Task {
        Task::of(&self.header)
    }
}

impl Store {
    /// Describes the model that a pull of `reference` would download or make.
    pub fn preview(&self, reference: &str) -> Result<Preview, Error> {
        let reference = match self.resolve(reference)? {
            Resolved::Hub(reference) => reference,
            Resolved::Artifact(_) => return Err(Error::NoPreview(reference.to_owned())),
            _ => return Err(Error::Unknown(reference.to_owned())),
        };
        let repository = Repository::open(&self.hub, &reference.repository)?;
        match Source::of(&repository, reference.tag.as_deref())? {
            Source::Gguf(choice) => of_gguf(&repository, &choice),
            Source::Checkpoint(conversion, files) => {
                of_checkpoint(&repository, &conversion, &files)
            }
        }
    }

    /// Fails if the disk lacks the space for a pull, beyond what earlier attempts have downloaded.
    pub fn check_space_for(&self, preview: &Preview) -> Result<(), Error> {
        let repository = preview.name.split(':').next().unwrap_or_default();
        super::fetch::check_space(&self.layout, repository, preview.disk_bytes)
    }
}

fn of_gguf(repository: &Repository, choice: &Choice) -> Result<Preview, Error> {
    let shown = |file: &&RemoteFile| Path::new(&repository.name).join(&file.path);
    let paths: Vec<_> = choice.shards.iter().map(shown).collect();
    let header = join_headers(&paths, |index| {
        gguf_header(repository, choice.shards[index], paths[index].clone())
    })?;
    architecture(&header).map_err(|what| Error::NoModel {
        path: paths[0].clone(),
        what,
    })?;
    let projector_bytes = repository.total_bytes(choice.projector)?;
    let weights_bytes = repository.total_bytes(choice.shards.iter().copied())?;
    let bytes = weights_bytes.saturating_add(projector_bytes);
    Ok(Preview {
        name: format!("{}:{}", repository.name, choice.tag),
        header,
        bytes,
        projector_bytes,
        quantize_to: None,
        download_bytes: bytes,
        disk_bytes: bytes,
    })
}

/// Reads ever more of a GGUF until its header parses. The parser's limit on a header ends that.
fn gguf_header(repository: &Repository, file: &RemoteFile, path: PathBuf) -> Result<Header, Error> {
    let (length, mut start) = (repository.info(file)?.bytes, Vec::new());
    loop {
        let wanted = FIRST_READ_BYTES.max(2 * start.len() as u64);
        repository.read_start(file, &mut start, wanted)?;
        match Header::parse(&start[..], length) {
            Err(ErrorKind::Unreadable(_)) if wanted < length => {}
            parsed => return Ok(parsed.map_err(|kind| gguf::Error { path, kind })?),
        }
    }
}

fn of_checkpoint(
    repository: &Repository,
    conversion: &Conversion,
    files: &[&RemoteFile],
) -> Result<Preview, Error> {
    let read = |file: &&RemoteFile| {
        let mut shard = ShardHeader {
            name: file.path.clone(),
            start: Vec::new(),
            file_bytes: repository.info(file)?.bytes,
        };
        repository.read_start(file, &mut shard.start, FIRST_READ_BYTES)?;
        let wanted = shard.wanted_bytes();
        repository.read_start(file, &mut shard.start, wanted)?;
        Ok(shard)
    };
    let shards = files.iter().map(read).collect::<Result<_, Error>>()?;
    let header = conversion.header(shards);
    let header = header.map_err(|cause| Error::convert(&repository.name, cause))?;
    let download_bytes = repository.total_bytes(files.iter().copied())?;
    Ok(Preview {
        name: format!("{}:{}", repository.name, conversion.tag),
        bytes: header.tensors.last().map_or(0, |it| it.offset + it.bytes),
        header,
        projector_bytes: 0,
        quantize_to: conversion.quantization,
        download_bytes,
        disk_bytes: conversion.disk_bytes(download_bytes),
    })
}
