//! An artifact's manifest, and the places that artifacts are read from.

use std::fmt::{Debug, Display};
use std::path::Path;

use oci_spec::image::{Descriptor, ImageIndex, ImageManifest};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::Error;

/// The largest manifest that the distribution specification expects everyone to take.
pub(crate) const MAX_MANIFEST_BYTES: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
/// The most indexes that may lead to a manifest.
const MAX_INDEXES: usize = 3;
const SCHEMA_VERSION: u64 = 2;
pub(crate) const TITLE: &str = "org.opencontainers.image.title";

/// An archive or a repository. It displays as the name that the user knows it by.
pub trait Source: Debug + Display {
    /// The manifest or the index that the source starts at.
    fn root(&self) -> Result<Vec<u8>, Error>;

    /// A manifest or an index that an index names. The caller checks its digest.
    fn child(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error>;

    /// Writes a blob to `path`, and fails unless it has its size and its digest.
    fn save(&self, blob: &Descriptor, path: &Path) -> Result<(), Error>;

    /// Checks a blob that is not needed, if that takes no download.
    fn check(&self, blob: &Descriptor) -> Result<(), Error>;

    /// Whether what has been saved is worth keeping after this error.
    fn can_resume(&self, _: &Error) -> bool {
        false
    }
}

/// A manifest. All its digests are SHA-256.
#[derive(Debug)]
pub struct Artifact {
    /// The manifest's own digest, with its `sha256:`.
    pub digest: String,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Artifact {
    /// Reads the one manifest that `source` leads to.
    pub fn read(source: &dyn Source) -> Result<Self, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Kind {
            schema_version: u64,
            manifests: Option<IgnoredAny>,
        }
        let refuse = |cause: String| Error::refused(source, cause);
        let malformed = |cause| refuse(format!("its manifest is damaged: {cause}"));
        let mut json = source.root()?;
        for _ in 0..=MAX_INDEXES {
            let kind: Kind = serde_json::from_slice(&json).map_err(malformed)?;
            if kind.schema_version != SCHEMA_VERSION {
                let version = kind.schema_version;
                return Err(refuse(format!(
                    "its manifest has version {version}, and this nearmetal reads only {SCHEMA_VERSION}"
                )));
            }
            if kind.manifests.is_none() {
                let manifest = serde_json::from_slice(&json).map_err(malformed)?;
                return Self::checked(&manifest, &json).map_err(refuse);
            }
            let index = serde_json::from_slice(&json).map_err(malformed)?;
            let child = only_child(&index).map_err(refuse)?;
            json = source.child(child)?;
            check_digest(source, child.digest().as_ref(), &files::sha256_of(&json))?;
        }
        Err(refuse(format!("it nests over {MAX_INDEXES} indexes")))
    }

    fn checked(manifest: &ImageManifest, json: &[u8]) -> Result<Self, String> {
        let artifact = Self {
            digest: format!("sha256:{}", files::sha256_of(json)),
            config: manifest.config().clone(),
            layers: manifest.layers().clone(),
        };
        if artifact.layers.len() > MAX_LAYERS {
            return Err(format!("it has over {MAX_LAYERS} layers"));
        }
        artifact.blobs().try_for_each(is_sha256)?;
        Ok(artifact)
    }

    /// The config, then the layers.
    pub fn blobs(&self) -> impl Iterator<Item = &Descriptor> {
        [&self.config].into_iter().chain(&self.layers)
    }
}

/// The manifest of an index. One manifest may be listed under several tags.
fn only_child(index: &ImageIndex) -> Result<&Descriptor, String> {
    match index.manifests().as_slice() {
        [first, rest @ ..] if rest.iter().all(|it| it.digest() == first.digest()) => {
            is_sha256(first).map(|()| first)
        }
        all => Err(format!("it lists {} manifests, and not one", all.len())),
    }
}

fn is_sha256(blob: &Descriptor) -> Result<(), String> {
    let other = || format!("the digest {} is no SHA-256", blob.digest());
    blob.as_digest_sha256().map(drop).ok_or_else(other)
}

/// Fails unless `sha256`, in hex, is the `expected` digest.
pub(crate) fn check_digest(place: &dyn Display, expected: &str, sha256: &str) -> Result<(), Error> {
    match expected.strip_prefix("sha256:") == Some(sha256) {
        true => Ok(()),
        false => Err(damaged(place, expected, sha256)),
    }
}

pub(crate) fn check_size(place: &dyn Display, blob: &Descriptor, found: u64) -> Result<(), Error> {
    let (name, size) = (label(blob), blob.size());
    let cause = || format!("its {name} has {found} bytes, and its manifest says {size}");
    (found == size)
        .then_some(())
        .ok_or_else(|| Error::refused(place, cause()))
}

pub(crate) fn damaged(place: &dyn Display, expected: &str, sha256: &str) -> Error {
    let cause =
        format!("it is damaged: what should have the digest {expected} has sha256:{sha256}");
    Error::refused(place, cause)
}

pub fn annotation<'a>(blob: &'a Descriptor, key: &str) -> Option<&'a str> {
    blob.annotations().as_ref()?.get(key).map(String::as_str)
}

/// A blob's name in messages: its title, or else the start of its digest.
pub fn label(blob: &Descriptor) -> String {
    match annotation(blob, TITLE) {
        Some(title) => format!("{:.60}", terminal::one_line(title)),
        None => format!("{:.19}", blob.digest().as_ref()),
    }
}
