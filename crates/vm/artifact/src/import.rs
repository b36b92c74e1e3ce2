//! Makes a named VM of an untrusted artifact. Nothing enters the store before all has been checked.

use std::path::{Path, PathBuf};

use files::At;
use fleet::VmCommand;
use home::{Environment, Home, PinnedFile, PinnedModel, Record, Registry, check_name};
use models::modelpack::{Layers, Role};
use models::{Origin, Received, companion};
use oci::{Artifact, Descriptor, Reference, Source};
use vmm::snapshot::{Conditions, Snapshot};

use crate::Error;
use crate::description::{Description, ModelName, local_flags};
use crate::export::files_of;

const FILES: [Role; 5] = [
    Role::Model,
    Role::Projector,
    Role::Draft,
    Role::Adapter,
    Role::Template,
];

#[derive(Debug)]
pub struct Import<'a> {
    pub source: &'a dyn Source,
    /// The reference of a source that is a registry.
    pub reference: Option<&'a Reference>,
    /// The VM's name, in place of the artifact's own.
    pub name: Option<&'a str>,
    /// Whether a VM of that name may be replaced.
    pub replace: bool,
    pub with_state: bool,
}

/// A VM that is yet to be stored. Its blobs and its state stay for as long as this lives.
#[derive(Debug)]
pub struct Imported {
    pub record: Record,
    /// The VM that has the name now.
    pub old: Option<Record>,
    /// The artifact's digest.
    pub digest: String,
    /// Whether the artifact has a state that was not asked for.
    pub has_skipped_state: bool,
    /// `None` if the VM is that environment already.
    pub command: Option<VmCommand>,
    _layers: Received,
    _template: Option<models::Imported>,
}

impl Import<'_> {
    pub fn run(&self, home: &Home) -> Result<Imported, Error> {
        let artifact = Artifact::read(self.source)?;
        let layers = Layers::of(&artifact).map_err(|cause| self.refusal(cause))?;
        let has_state = layers.one(Role::State).is_some();
        if self.with_state && !has_state {
            return Err(Error::NoState(self.source.to_string()));
        }
        let mut received = home.store.begin_receiving(layers.clone())?;
        received.fetch(self.source, &[Role::Description])?;
        let description = self.description(&artifact, &layers, &received)?;
        let old = self.occupant(home, &description.name, &layers)?;

        let state = self.with_state.then_some(Role::State);
        received.fetch(self.source, &Vec::from_iter(FILES.into_iter().chain(state)))?;
        received.check_the_rest(self.source, &artifact)?;
        let refuse = |cause: Error| received.refusal(self.source, &cause);
        let template = layers.one(Role::Template).map(|it| received.path(it));
        let template = template
            .map(|path| companion::read_template(&path))
            .transpose();
        let template = template.map_err(|cause| refuse(cause.into()))?;
        let record =
            record(home, description, &layers, &received, template.as_deref()).map_err(refuse)?;
        match vmm::check_arguments(home, &record.settings, template.as_deref()) {
            Err(cause @ vmm::Error::Arguments { .. }) => return Err(self.refusal(cause)),
            checked => checked.map_err(fleet::Error::from)?,
        }
        let state = layers.one(Role::State).filter(|_| self.with_state);
        let state = state.map(|layer| received.path(layer));
        if let Some(path) = &state {
            check_state(home, &record, path).map_err(|it| Error::UnusableState(refuse(it)))?;
        }
        let is_reset = |old: &Record| self.replace && local_flags(&old.settings).next().is_some();
        let is_kept = |old: &Record| is_same(old, &record) && !is_reset(old);
        let is_same = state.is_none() && old.as_ref().is_some_and(is_kept);
        if let Some(old) = old.as_ref().filter(|_| !is_same && !self.replace) {
            return Err(Error::Exists(old.name.clone()));
        }

        received.keep()?;
        let template = template.map(|text| home.store.import_template(&text));
        let template = template.transpose()?;
        let record = record.with_blobs(home);
        Ok(Imported {
            command: (!is_same).then(|| command(record.clone(), old.as_ref(), state)),
            record,
            old,
            digest: artifact.digest,
            has_skipped_state: has_state && !self.with_state,
            _layers: received,
            _template: template,
        })
    }

    fn refusal(&self, cause: impl ToString) -> Error {
        oci::Error::refused(self.source, cause).into()
    }

    /// The artifact's description, under the name that the VM is to have.
    fn description(
        &self,
        artifact: &Artifact,
        layers: &Layers,
        received: &Received,
    ) -> Result<Description, Error> {
        let mut description = match (layers.one(Role::Description), self.reference) {
            (Some(layer), _) => {
                let path = received.path(layer);
                let json = std::fs::read(&path).at("read", &path)?;
                Description::parse(&json).map_err(|cause| self.refusal(cause))?
            }
            (None, Some(reference)) => {
                let name = reference.repository().rsplit('/').next();
                let model = ModelName {
                    name: models::name_of_artifact(reference),
                    origin: Some(Origin::of_artifact(reference, artifact)),
                };
                Description::of_model(name.unwrap_or_default(), model)
            }
            (None, None) => {
                let name = format!("{:.19}", artifact.digest);
                Description::of_model("", ModelName { name, origin: None })
            }
        };
        let parts = [
            (Role::Draft, description.draft.is_some()),
            (Role::Adapter, description.lora.is_some()),
            (Role::Template, description.template.is_some()),
        ];
        for (role, _) in parts.into_iter().filter(|it| it.1) {
            let lacks = || self.refusal(format!("it lacks its {} layer", <&str>::from(role)));
            layers.one(role).ok_or_else(lacks)?;
        }
        if description.draft.is_none() && layers.one(Role::Draft).is_some() {
            return Err(self.refusal("its description names no draft model"));
        }
        match self.name {
            Some(name) => description.name = name.into(),
            None => {
                check_name(&description.name).or(Err(Error::NoName(self.source.to_string())))?
            }
        }
        Ok(description)
    }

    /// The VM that has `name`. If that is in the way, this fails before any weights are transferred.
    fn occupant(&self, home: &Home, name: &str, layers: &Layers) -> Result<Option<Record>, Error> {
        let Some(old) = Registry::new(home).get(name)? else {
            return Ok(home.check_unused(name).map(|()| None)?);
        };
        let pinned = files_of(&old);
        let is_pinned =
            |layer: &Descriptor| pinned.iter().any(|it| it.3 == layer.digest().digest());
        let mut weights = layers.iter().filter(|it| it.0.is_gguf());
        match self.replace || (!self.with_state && weights.all(|it| is_pinned(it.1))) {
            true => Ok(Some(old)),
            false => Err(Error::Exists(old.name)),
        }
    }
}

/// The record, with its files where they have been received. All of them have been checked to fit.
fn record(
    home: &Home,
    description: Description,
    layers: &Layers,
    received: &Received,
    template: Option<&str>,
) -> Result<Record, Error> {
    let hash = |layer: &Descriptor| layer.digest().digest().to_owned();
    let model = |ModelName { name, origin }, roles: &[Role]| {
        let mut model = received.model(&name, roles[0])?;
        model.origin = origin;
        let sha256 = roles
            .iter()
            .flat_map(|&role| layers.all(role))
            .map(hash)
            .collect();
        Ok::<_, Error>(PinnedModel { model, sha256 })
    };
    let file = |role: Role, name: Option<String>| {
        layers.one(role).map(|layer| PinnedFile {
            name: name.unwrap_or_else(|| oci::label(layer)),
            path: received.path(layer),
            sha256: hash(layer),
        })
    };
    // The store keeps a template's text, however its file was saved.
    let template = template.zip(file(Role::Template, description.template));
    let template = template.map(|(text, file)| PinnedFile {
        sha256: files::sha256_of(text),
        ..file
    });
    let draft = description.draft.map(|name| model(name, &[Role::Draft]));
    let environment = Environment {
        system: description.system,
        template,
        lora: file(Role::Adapter, description.lora),
        draft: draft.transpose()?,
    };
    let model = model(description.model, &[Role::Model, Role::Projector])?;
    fleet::check_environment(&environment, &model.model, &description.settings)?;
    let record = Record::new(home, &description.name, model, description.settings)?;
    Ok(Record {
        engine: description.engine.unwrap_or(record.engine),
        environment,
        ..record
    })
}

fn check_state(home: &Home, record: &Record, path: &Path) -> Result<(), Error> {
    let snapshot = Snapshot::open(path)?;
    let now = Conditions::of(home, &record.clone().into()).map_err(fleet::Error::from)?;
    snapshot.check(&now)?;
    Ok(snapshot.check_portable(&record.settings)?)
}

/// Whether two records have the same environment, whatever its parts are called.
fn is_same(old: &Record, new: &Record) -> bool {
    let contents = |record| {
        let hashes = Vec::from_iter(files_of(record).into_iter().map(|it| (it.0, it.3)));
        let it = Description::of(record);
        (hashes, it.engine, it.system, it.settings)
    };
    contents(old) == contents(new)
}

fn command(record: Record, old: Option<&Record>, state: Option<PathBuf>) -> VmCommand {
    let Some(old) = old else {
        let record = record.into();
        return VmCommand::Create { record, state };
    };
    // These say how the VM is served, and not what it is.
    let record = Box::new(Record {
        name: old.name.clone(),
        revision: old.revision,
        autostart: old.autostart,
        fallback: old.fallback.clone(),
        ..record
    });
    VmCommand::Set { record, state }
}
