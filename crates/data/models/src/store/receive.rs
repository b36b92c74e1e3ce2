//! Takes an artifact's layers into the store. They wait in a staging folder until all have been checked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use files::Lock;
use oci::{Artifact, Descriptor, Source};

use super::{BlobKind, Imported, Store};
use crate::modelpack::{Layers, Role};
use crate::{Error, Model};

/// Layers that have passed their digests. What is not [kept](Self::keep) is deleted with this.
#[derive(Debug)]
pub struct Received {
    store: Store,
    layers: Layers,
    /// What the staging folder is named after.
    key: String,
    /// The hashes of the layers that have been fetched.
    fetched: BTreeSet<String>,
    /// The layers that are blobs of the store, by hash.
    stored: BTreeMap<String, Imported>,
    /// Whether the folder has a part of a download, for a later pull to go on from.
    is_resumable: bool,
    _lock: Lock,
}

impl Store {
    pub fn begin_receiving(&self, layers: Layers) -> Result<Received, Error> {
        // By the weights, so that a pull goes on after the tag has moved to another system prompt.
        let weights = layers.one(Role::Model).expect("every artifact has a model");
        let key = format!("artifact {}", weights.digest());
        Ok(Received {
            _lock: Lock::acquire(&self.layout.lock(&key), "another pull of the same model")?,
            is_resumable: self.layout.staging(&key).exists(),
            store: self.clone(),
            layers,
            key,
            fetched: BTreeSet::new(),
            stored: BTreeMap::new(),
        })
    }
}

impl Received {
    /// Fetches the layers that have one of these `roles`, unless the store has them.
    pub fn fetch(&mut self, source: &dyn Source, roles: &[Role]) -> Result<(), Error> {
        let mut missing = BTreeMap::new();
        for (role, layer) in self.layers.iter().filter(|(role, _)| roles.contains(role)) {
            let sha256 = layer.digest().digest();
            let stored = role
                .is_gguf()
                .then(|| self.store.whole(sha256, BlobKind::Gguf));
            match stored.flatten() {
                Some(blob) => drop(self.stored.insert(sha256.into(), blob)),
                None => drop(missing.insert(sha256, layer)),
            }
        }
        let bytes = missing.values().map(|it| it.size());
        let bytes = bytes.fold(0, u64::saturating_add);
        super::fetch::check_space(&self.store.layout, &self.key, bytes)?;
        files::create_private(&self.folder())?;
        for (sha256, layer) in missing {
            let saved = source.save(layer, &self.path(layer));
            saved.inspect_err(|error| self.is_resumable = source.can_resume(error))?;
            self.fetched.insert(sha256.into());
        }
        // With the weights whole, what follows is a refusal or a success.
        self.is_resumable &= !roles.contains(&Role::Model);
        Ok(())
    }

    /// Checks the blobs of `artifact` that have not been fetched, where that takes no download.
    pub fn check_the_rest(&self, source: &dyn Source, artifact: &Artifact) -> Result<(), Error> {
        let mut rest = artifact
            .blobs()
            .filter(|it| !self.fetched.contains(it.digest().digest()));
        Ok(rest.try_for_each(|blob| source.check(blob))?)
    }

    fn folder(&self) -> PathBuf {
        self.store.layout.staging(&self.key)
    }

    /// The file that has a layer now.
    pub fn path(&self, layer: &Descriptor) -> PathBuf {
        let sha256 = layer.digest().digest();
        let stored = self.stored.get(sha256).map(|blob| blob.path.clone());
        stored.unwrap_or_else(|| self.folder().join(sha256))
    }

    /// The model in the layers of this `role`, once they have been checked to make one.
    pub fn model(&self, name: &str, role: Role) -> Result<Model, Error> {
        let shards = Vec::from_iter(self.layers.all(role).map(|it| self.path(it)));
        let model = Model::inspect(name, &shards)?;
        match self.layers.one(Role::Projector) {
            Some(layer) if role == Role::Model => model.with_projector(&self.path(layer)),
            _ => Ok(model),
        }
    }

    /// The error for `source`, whose layers `cause` speaks of by their paths here.
    pub fn refusal(&self, source: &dyn Source, cause: &dyn ToString) -> oci::Error {
        let mut cause = cause.to_string();
        for (_, layer) in self.layers.iter() {
            let path = self.path(layer);
            for path in path.canonicalize().into_iter().chain([path]) {
                let name = format!("its {}", oci::label(layer));
                cause = cause.replace(&*path.to_string_lossy(), &name);
            }
        }
        oci::Error::refused(source, cause)
    }

    /// Makes blobs of the GGUFs. `prune` leaves them for as long as this lives.
    pub fn keep(&mut self) -> Result<(), Error> {
        let _store = self.store.lock()?;
        for (role, layer) in self.layers.iter() {
            let (sha256, path) = (layer.digest().digest(), self.path(layer));
            if role.is_gguf() && !self.stored.contains_key(sha256) && self.fetched.contains(sha256)
            {
                // An artifact may be private, so only the owner may read it.
                let blob = self.store.adopt(&path, 0o400, sha256, BlobKind::Gguf)?;
                self.stored.insert(sha256.into(), blob);
            }
        }
        Ok(())
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        if !self.is_resumable {
            // `prune` gets what this cannot delete.
            drop(files::remove(&self.folder()));
        }
    }
}
