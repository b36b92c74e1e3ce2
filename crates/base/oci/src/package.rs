//! An artifact that is about to be written.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use files::At;
use net::{Bytes, Payload};
use oci_spec::image::{Descriptor, Digest, MediaType};
use serde_json::{Value, json};

use crate::Error;
use crate::source::TITLE;

#[derive(Clone, Debug)]
pub struct Blob {
    pub descriptor: Descriptor,
    content: Content,
}

#[derive(Clone, Debug)]
enum Content {
    Bytes(Bytes),
    File(PathBuf),
}

/// A manifest, and the blobs that it names.
#[derive(Debug)]
pub struct Package {
    pub(crate) manifest: Blob,
    /// Each blob once, even if it is several layers.
    pub(crate) blobs: Vec<Blob>,
}

impl Blob {
    /// A JSON document. Its keys are sorted, so equal documents have one digest.
    pub fn of_json(media_type: &str, mut json: Value) -> Self {
        json.sort_all_objects();
        let bytes = Bytes::from(json.to_string());
        let (sha256, size) = (files::sha256_of(&bytes), bytes.len() as u64);
        Self::new(media_type, &sha256, size, Content::Bytes(bytes))
    }

    /// A file that the caller has checked to have this SHA-256.
    pub fn of_file(media_type: &str, path: &Path, sha256: &str) -> Result<Self, Error> {
        let size = path.metadata().at("read", path)?.len();
        let content = Content::File(path.into());
        Ok(Self::new(media_type, sha256, size, content))
    }

    fn new(media_type: &str, sha256: &str, size: u64, content: Content) -> Self {
        let digest = Digest::try_from(format!("sha256:{sha256}")).expect("it is a hash in hex");
        Self {
            descriptor: Descriptor::new(media_type.into(), size, digest),
            content,
        }
    }

    /// Adds the name of the file that other tools unpack the blob to.
    #[must_use]
    pub fn titled(self, title: &str) -> Self {
        self.annotated(TITLE, title)
    }

    #[must_use]
    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        let mut all = self.descriptor.annotations().clone().unwrap_or_default();
        all.insert(key.into(), value.into());
        self.descriptor.set_annotations(Some(all));
        self
    }

    pub(crate) fn reader(&self) -> Result<Box<dyn Read + '_>, Error> {
        Ok(match &self.content {
            Content::Bytes(bytes) => Box::new(&bytes[..]),
            Content::File(path) => Box::new(File::open(path).at("read", path)?),
        })
    }

    /// A part of the blob, as a request's body.
    pub(crate) fn payload(&self, range: Range<u64>) -> Result<Payload, Error> {
        let index = |offset: u64| usize::try_from(offset).expect("it is in memory");
        Ok(match &self.content {
            Content::Bytes(bytes) => bytes.slice(index(range.start)..index(range.end)).into(),
            Content::File(path) => {
                Payload::of_file(Arc::new(File::open(path).at("read", path)?), range)
            }
        })
    }
}

impl Package {
    /// The manifest has no date, so the same layers always give the same digest.
    pub fn new(artifact_type: &str, config: Blob, layers: Vec<Blob>) -> Self {
        let media_type = MediaType::ImageManifest;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": media_type,
            "artifactType": artifact_type,
            "config": config.descriptor,
            "layers": Vec::from_iter(layers.iter().map(|it| &it.descriptor)),
        });
        let keyed = |blob: Blob| (blob.descriptor.digest().to_string(), blob);
        let blobs = BTreeMap::from_iter(layers.into_iter().chain([config]).map(keyed));
        Self {
            manifest: Blob::of_json(media_type.as_ref(), manifest),
            blobs: blobs.into_values().collect(),
        }
    }

    /// The manifest's digest, with its `sha256:`.
    pub fn digest(&self) -> &str {
        self.manifest.descriptor.digest().as_ref()
    }

    pub fn bytes(&self) -> u64 {
        self.blobs.iter().map(|it| it.descriptor.size()).sum()
    }
}
