//! The store's paths. Released versions share these paths, so they never change.
//!
//! ```text
//! models/records/KEY.json       one for each name; a model exists once its record does
//! models/blobs/sha256-HEX.gguf  read-only, shared by all the records that name it
//! models/blobs/sha256-HEX.jinja a named VM's chat template
//! models/staging/KEY/           one repository's unfinished pull, or one file's unfinished copy
//! models/registries/            hints that make a push to a registry faster
//! models/locks/KEY              held by whoever uses that staging folder
//! models/locks/store            held, briefly, by whoever adds or removes blobs and records
//! ```
//!
//! A KEY is the SHA-256 of a name in lower case. So names may hold any character, and are matched
//! alike on file systems that do and do not fold case.

use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlobKind {
    Gguf,
    Template,
}

impl BlobKind {
    fn extension(self) -> &'static str {
        match self {
            Self::Gguf => "gguf",
            Self::Template => "jinja",
        }
    }

    /// The hash and the kind in a blob's file name.
    pub(super) fn parse(path: &Path) -> Option<(&str, Self)> {
        let name = path.file_name()?.to_str()?;
        let (hash, extension) = name.strip_prefix("sha256-")?.split_once('.')?;
        let mut kinds = [Self::Gguf, Self::Template].into_iter();
        let kind = kinds.find(|kind| kind.extension() == extension)?;
        is_hash(hash.as_bytes()).then_some((hash, kind))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Layout {
    root: PathBuf,
}

impl Layout {
    pub(super) fn new(home: &Path) -> Self {
        let root = home.join("models");
        Self {
            root: std::path::absolute(&root).unwrap_or(root),
        }
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    pub(super) fn record(&self, name: &str) -> PathBuf {
        self.root.join(format!("records/{}.json", key(name)))
    }

    pub(super) fn blob(&self, sha256: &str) -> PathBuf {
        self.blob_of(sha256, BlobKind::Gguf)
    }

    pub(super) fn blob_of(&self, sha256: &str, kind: BlobKind) -> PathBuf {
        let extension = kind.extension();
        self.root.join(format!("blobs/sha256-{sha256}.{extension}"))
    }

    pub(super) fn staging(&self, repository: &str) -> PathBuf {
        self.root.join("staging").join(key(repository))
    }

    pub(super) fn lock(&self, repository: &str) -> PathBuf {
        self.root.join("locks").join(key(repository))
    }

    pub(super) fn registry_notes(&self) -> PathBuf {
        self.root.join("registries")
    }

    pub(super) fn store_lock(&self) -> PathBuf {
        self.root.join("locks/store")
    }

    pub(super) fn all_records(&self) -> Result<Vec<PathBuf>, files::Error> {
        let mut paths = files::children(&self.root.join("records"))?;
        paths.retain(|path| path.extension().is_some_and(|ending| ending == "json"));
        Ok(paths)
    }

    /// The real paths of all blobs, leaving out links and other programs' files.
    pub(super) fn all_blobs(&self) -> Result<Vec<PathBuf>, files::Error> {
        let folder = self.root.join("blobs");
        let mut paths = files::children(&folder.canonicalize().unwrap_or(folder))?;
        paths.retain(|path| BlobKind::parse(path).is_some() && !path.is_symlink());
        Ok(paths)
    }

    /// Each staging folder, with its lock.
    pub(super) fn all_staging(&self) -> Result<Vec<(PathBuf, PathBuf)>, files::Error> {
        let with_lock = |folder: PathBuf| {
            let key = folder.file_name().unwrap_or_default();
            let lock = self.root.join("locks").join(key);
            (folder, lock)
        };
        let mut folders = files::children(&self.root.join("staging"))?;
        folders.retain(|folder| is_hash(folder.file_name().unwrap_or_default().as_encoded_bytes()));
        Ok(folders.into_iter().map(with_lock).collect())
    }
}

fn is_hash(name: &[u8]) -> bool {
    name.len() == 64 && name.iter().all(u8::is_ascii_hexdigit)
}

/// A name's key. Only ASCII case is folded: Unicode's rules change, and keys must not.
fn key(name: &str) -> String {
    files::sha256_of(name.to_ascii_lowercase())
}
