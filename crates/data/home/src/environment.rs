//! What makes a named VM more than its model: a system prompt, a template, an adapter and a draft model.

use std::iter::zip;
use std::path::{Path, PathBuf};

use models::{BlobKind, Imported, Model, Store};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Environment {
    /// The system prompt of the chats that have none.
    pub system: Option<String>,
    /// The chat template, in place of the model's own.
    pub template: Option<PinnedFile>,
    pub lora: Option<PinnedFile>,
    /// The model that proposes tokens for speculative decoding.
    pub draft: Option<PinnedModel>,
}

/// A file of the user's, as a blob of the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedFile {
    /// The name of the user's file.
    pub name: String,
    pub path: PathBuf,
    pub sha256: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedModel {
    pub model: Model,
    /// The hash of each of the model's files.
    pub sha256: Vec<String>,
}

impl Environment {
    /// Each file, with its pinned SHA-256.
    pub fn files(&self) -> impl Iterator<Item = (&Path, &str)> {
        let single = self.template.iter().chain(&self.lora);
        let draft = self.draft.iter();
        let draft =
            draft.flat_map(|it| zip(it.model.files(), it.sha256.iter().map(String::as_str)));
        single.map(|it| (&*it.path, &*it.sha256)).chain(draft)
    }

    pub fn draft_model(&self) -> Option<&Model> {
        self.draft.as_ref().map(|draft| &draft.model)
    }

    /// The hashes that a KV cache depends on, each under its flag.
    pub fn computing_hashes(&self) -> [(&'static str, Option<String>); 2] {
        [
            ("--lora", self.lora.as_ref().map(|it| it.sha256.clone())),
            ("--draft", self.draft.as_ref().map(|it| it.sha256.join(" "))),
        ]
    }

    pub(crate) fn relocate(&mut self, store: &Store) {
        for (file, kind) in [
            (&mut self.template, BlobKind::Template),
            (&mut self.lora, BlobKind::Gguf),
        ] {
            if let Some(file) = file
                && let Some(path) = store.blob(&file.sha256, kind)
            {
                file.path = path;
            }
        }
        if let Some(PinnedModel { model, sha256 }) = &mut self.draft {
            relocate_model(store, model, sha256);
        }
    }
}

/// Points each file at the blob with its hash, if the store has that.
pub(crate) fn relocate_model(store: &Store, model: &mut Model, sha256: &[String]) {
    let locate = |(path, sha256): (&Path, &String)| {
        let blob = store.blob(sha256, BlobKind::Gguf);
        blob.unwrap_or_else(|| path.into())
    };
    model.move_files(Vec::from_iter(zip(model.files(), sha256).map(locate)));
}

impl PinnedFile {
    /// The file that was imported from `source` as `blob`.
    pub fn new(source: &Path, blob: &Imported) -> Self {
        let name = source.file_name().unwrap_or_default();
        Self {
            name: name.to_string_lossy().into(),
            path: blob.path.clone(),
            sha256: blob.sha256.clone(),
        }
    }
}

impl PinnedModel {
    /// Gives the store a copy of the model's files that it lacks. Also returns all the blobs.
    pub fn import(store: &Store, model: &Model) -> Result<(Self, Vec<Imported>), models::Error> {
        let (model, blobs) = store.import_model(model)?;
        let sha256 = blobs.iter().map(|it| it.sha256.clone()).collect();
        Ok((Self { model, sha256 }, blobs))
    }
}
