//! Copies users' files into the store, so that nothing done to the originals changes what is served.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use files::{At, Lock};

use super::Store;
use super::layout::BlobKind;
use crate::{Error, Model};

/// A file that takes long enough to hash and copy that the user is told.
const LARGE_BYTES: u64 = 1 << 30;

/// A blob. Its lock keeps `prune` off until a record names it.
#[derive(Debug)]
pub struct Imported {
    pub path: PathBuf,
    pub sha256: String,
    _lock: Lock,
}

impl Store {
    /// The model with all its files in the store, and the blob of each of its [files](Model::files).
    pub fn import_model(&self, model: &Model) -> Result<(Model, Vec<Imported>), Error> {
        let blobs = model.files().map(|file| self.import(file));
        let blobs = blobs.collect::<Result<Vec<_>, _>>()?;
        let mut model = model.clone();
        model.move_files(blobs.iter().map(|blob| blob.path.clone()));
        Ok((model, blobs))
    }

    /// The blob with the contents of a GGUF. A new one is a reflink, if the file system has those.
    pub fn import(&self, file: &Path) -> Result<Imported, Error> {
        let file = &fs::canonicalize(file).at("read", file)?;
        let (sha256, bytes) = (self.hash_of_blob(file), files::size(file)?);
        if let Some(sha256) = sha256 {
            return self.hold(sha256, BlobKind::Gguf);
        }
        if bytes > LARGE_BYTES {
            tracing::info!("Copying {} into the store", file.display());
        }
        self.add(files::sha256(file)?, BlobKind::Gguf, |copy| {
            fs::copy(file, copy).at("copy the file to", copy)?;
            Ok(())
        })
        .and_then(|blob| blob.ok_or_else(|| Error::Unsettled(file.clone())))
    }

    pub fn import_template(&self, text: &str) -> Result<Imported, Error> {
        let write = |copy: &Path| Ok(files::write_atomic(copy, text)?);
        let blob = self.add(files::sha256_of(text), BlobKind::Template, write)?;
        blob.ok_or_else(|| Error::Unsettled(self.layout.root().into()))
    }

    /// The real path of the blob with this hash, if the store has it.
    pub fn blob(&self, sha256: &str, kind: BlobKind) -> Option<PathBuf> {
        self.layout.blob_of(sha256, kind).canonicalize().ok()
    }

    /// The hash that a file must have, if this is the real path of a blob.
    pub fn hash_of_blob(&self, path: &Path) -> Option<String> {
        let (sha256, kind) = BlobKind::parse(path)?;
        (self.blob(sha256, kind)? == path).then(|| sha256.into())
    }

    /// Takes a blob whose contents are not those of its name out of the store, so that the next pull
    /// replaces it. `prune` deletes it.
    pub fn set_aside(&self, blob: &Path, sha256: &str) -> Result<(), Error> {
        let aside = self.layout.staging(sha256).join("damaged");
        Ok(files::rename_durably(blob, &aside)?)
    }

    /// Has `write` make the blob, unless the store has it whole. `None` if that gives other contents.
    fn add(
        &self,
        sha256: String,
        kind: BlobKind,
        write: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<Option<Imported>, Error> {
        let _lock = Lock::acquire(&self.layout.lock(&sha256), "another copy of the file")?;
        if let Some(blob) = self.whole(&sha256, kind) {
            return Ok(Some(blob));
        }
        let folder = self.layout.staging(&sha256);
        let copy = folder.join("copy");
        files::remove(&folder)?;
        files::create_parent(&copy)?;
        let add = || {
            write(&copy)?;
            if files::sha256(&copy)? != sha256 {
                return Ok(None);
            }
            // A copy has its original's mode, so a private file stays private.
            let mode = copy.metadata().at("read", &copy)?.permissions().mode() & 0o444;
            let _store = self.lock()?;
            self.adopt(&copy, mode | 0o400, &sha256, kind).map(Some)
        };
        let added = add();
        files::remove(&folder)?;
        added
    }

    /// The blob with this hash, if the store has it and its contents still have that hash.
    pub(super) fn whole(&self, sha256: &str, kind: BlobKind) -> Option<Imported> {
        let blob = self.hold(sha256.into(), kind).ok()?;
        (files::sha256(&blob.path).ok()? == sha256).then_some(blob)
    }

    /// Moves a checked file into the store, with this `mode`. The caller holds the store's lock.
    pub(super) fn adopt(
        &self,
        file: &Path,
        mode: u32,
        sha256: &str,
        kind: BlobKind,
    ) -> Result<Imported, Error> {
        fs::set_permissions(file, Permissions::from_mode(mode)).at("protect", file)?;
        files::rename_durably(file, &self.layout.blob_of(sha256, kind))?;
        self.hold(sha256.into(), kind)
    }

    fn hold(&self, sha256: String, kind: BlobKind) -> Result<Imported, Error> {
        let path = self.layout.blob_of(&sha256, kind);
        let lock = Lock::share(&path)?.ok_or_else(|| Error::NoFile(path.clone()))?;
        Ok(Imported {
            path: path.canonicalize().at("find", &path)?,
            sha256,
            _lock: lock,
        })
    }
}
