//! Makes the artifact of a named VM, or of one of its snapshots.

use std::path::Path;

use files::Lock;
use home::{Home, Record, Registry, Target, pins};
use models::gguf::ShardName;
use models::modelpack::{self, Role};
use oci::{Blob, Package};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::Error;
use crate::description::{Description, local_flags};

/// A package, whose files stay for as long as this lives.
#[derive(Debug)]
pub struct Export {
    pub package: Package,
    _files: Vec<Lock>,
    _state: Option<NamedTempFile>,
}

impl Export {
    pub fn new(
        home: &Home,
        name: &str,
        tag: Option<&str>,
        with_state: bool,
    ) -> Result<Self, Error> {
        let registry = Registry::new(home);
        if !registry.exists(name) {
            return Err(home::Error::UnknownVm(name.into()).into());
        }
        let (record, snapshot) = match tag {
            Some(tag) => fleet::tags::open(home, name, tag).map(|it| (it.0, Some(it.1)))?,
            None if with_state => return Err(Error::NoTag(name.into())),
            None => (registry.require(name)?, None),
        };
        let shown = tag.map_or(name.into(), |tag| format!("{name}@{tag}"));
        let description = Description::of(&record);
        description.check().map_err(|cause| Error::NotPortable {
            name: shown.clone(),
            cause,
        })?;
        let state = match snapshot.filter(|_| with_state) {
            Some(it) if it.manifest.state.is_none() => return Err(Error::NoState(shown)),
            Some(_) if record.settings.engine.is_some() || record.settings.kernel.is_some() => {
                return Err(Error::LocalState(shown));
            }
            Some(it) => Some(it.to_portable(&registry.snapshots_folder(name))?),
            None => None,
        };
        for flag in local_flags(&record.settings) {
            tracing::warn!("{shown} has {flag}, which stays on this host");
        }

        let target = Target::from(record.clone());
        let files = target.lock_files()?;
        pins::verify(home, &target)?;
        let mut layers = Vec::new();
        for (role, name, path, sha256) in files_of(&record) {
            layers.push(layer(
                role,
                &name,
                Blob::of_file(role.media_type(), path, sha256)?,
            ));
        }
        let json = Blob::of_json(Role::Description.media_type(), description.to_json());
        if json.descriptor.size() > modelpack::MAX_TEXT_BYTES {
            let cause = format!(
                "its description is over {} bytes",
                modelpack::MAX_TEXT_BYTES
            );
            return Err(Error::NotPortable { name: shown, cause });
        }
        layers.push(layer(Role::Description, "nearmetal.json", json));
        if let Some(path) = state.as_ref().map(NamedTempFile::path) {
            let blob = Blob::of_file(Role::State.media_type(), path, &files::sha256(path)?)?;
            layers.push(layer(Role::State, "state.snapshot", blob));
        }
        Ok(Self {
            package: Package::new(modelpack::MANIFEST, config(&record, &layers), layers),
            _files: files,
            _state: state,
        })
    }
}

/// Each of a record's files: its role, its name in the artifact, its path and its SHA-256. The names are
/// those that llama.cpp and Docker Model Runner find shards and projectors by.
pub(crate) fn files_of(record: &Record) -> Vec<(Role, String, &Path, &str)> {
    let shards = |role, prefix, count: usize| {
        ShardName::all(prefix, count as u64).map(move |name| match count {
            1 => (role, format!("{prefix}.gguf")),
            _ => (role, name.to_string()),
        })
    };
    let (model, environment) = (&record.model, &record.environment);
    let one = |is_there: bool, role, name: &str| is_there.then(|| (role, name.to_owned()));
    let drafts = environment.draft_model().map_or(0, |it| it.shards.len());
    let names = shards(Role::Model, "model", model.shards.len())
        .chain(one(
            model.projector.is_some(),
            Role::Projector,
            "mmproj.gguf",
        ))
        .chain(one(
            environment.template.is_some(),
            Role::Template,
            "chat_template.jinja",
        ))
        .chain(one(
            environment.lora.is_some(),
            Role::Adapter,
            "lora/adapter.gguf",
        ))
        .chain(shards(Role::Draft, "draft/model", drafts));
    let files = model
        .files()
        .zip(record.model_sha256.iter().map(String::as_str));
    let files = names.zip(files.chain(environment.files()));
    Vec::from_iter(files.map(|((role, name), (path, sha256))| (role, name, path, sha256)))
}

fn layer(role: Role, name: &str, blob: Blob) -> Blob {
    let blob = blob.titled(name).annotated(modelpack::FILE_PATH, name);
    blob.annotated(modelpack::ROLE, role.into())
}

/// ModelPack's config, which is for registries and other tools. An import reads the files themselves.
fn config(record: &Record, layers: &[Blob]) -> Blob {
    let digests = Vec::from_iter(layers.iter().map(|it| it.descriptor.digest()));
    let model = &record.model;
    let json = json!({
        "descriptor": {"name": record.name, "title": model.name, "family": model.architecture},
        "config": {"format": "gguf", "quantization": model.quantization},
        "modelfs": {"type": "layers", "diffIds": digests},
    });
    Blob::of_json(modelpack::CONFIG, json)
}
