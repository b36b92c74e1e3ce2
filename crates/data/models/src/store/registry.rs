//! Models that are named `oci://REFERENCE`, and pulled from a registry.

use oci::{Artifact, Reference, Repository};

use super::Store;
use super::record::{Location, Record};
use crate::modelpack::{Layers, Role};
use crate::{Error, Model, Origin};

const SCHEME: &str = "oci://";
const MODEL_ALONE: [Role; 2] = [Role::Model, Role::Projector];

/// The reference in `text`, if that starts with `oci://`.
pub(super) fn parse(text: &str) -> Result<Option<Reference>, Error> {
    let reference = text.starts_with(SCHEME).then(|| oci::parse_reference(text));
    Ok(reference.transpose()?)
}

/// The name that a registry's model is stored under.
pub fn name_of_artifact(reference: &Reference) -> String {
    format!("{SCHEME}{reference}")
}

impl Origin {
    /// The origin of the model in the artifact that `reference` has led to.
    pub fn of_artifact(reference: &Reference, artifact: &Artifact) -> Self {
        Self {
            repository: repository_of(reference),
            revision: artifact.digest.clone(),
            tag: reference.tag().unwrap_or_default().into(),
        }
    }

    pub(super) fn is(&self, reference: &Reference) -> bool {
        self.repository == repository_of(reference)
            && match reference.digest() {
                Some(digest) => self.revision == digest,
                None => reference.tag() == Some(&self.tag),
            }
    }
}

fn repository_of(reference: &Reference) -> String {
    format!(
        "{SCHEME}{}/{}",
        reference.registry(),
        reference.repository()
    )
}

impl Store {
    /// The same store, which reaches registries without TLS if `plain_http`.
    #[must_use]
    pub fn with_plain_http(self, plain_http: bool) -> Self {
        Self { plain_http, ..self }
    }

    pub fn registry_options(&self) -> oci::Options {
        oci::Options {
            plain_http: self.plain_http,
            notes: self.layout.registry_notes(),
        }
    }

    /// The record of `reference`, under its own name or a name that the user chose.
    pub(super) fn pulled_artifact(&self, reference: &Reference) -> Result<Option<Record>, Error> {
        let is_it = |record: &Record| record.origin.as_ref().is_some_and(|it| it.is(reference));
        let own = self.named(&name_of_artifact(reference))?.filter(is_it);
        Ok(own.or_else(|| self.records().into_iter().flatten().find(is_it)))
    }

    pub(super) fn pull_artifact(
        &self,
        reference: &Reference,
        as_name: Option<&str>,
    ) -> Result<Model, Error> {
        let name = name_of_artifact(reference);
        self.replaceable(&name)?;
        if let Ok(Some(mut record)) = self.pulled_artifact(reference)
            && record.is_usable(&self.layout)?
        {
            record.name = name;
            return self.publish(|| Ok(record), as_name);
        }
        let source = Repository::to_pull(reference, &self.registry_options())?;
        let artifact = Artifact::read(&source)?;
        let layers = Layers::of(&artifact).map_err(|cause| oci::Error::refused(&source, cause))?;
        let mut received = self.begin_receiving(layers.clone())?;
        received.fetch(&source, &MODEL_ALONE)?;
        received.check_the_rest(&source, &artifact)?;
        let model = received.model(&name, Role::Model);
        let mut model = model.map_err(|cause| received.refusal(&source, &cause))?;
        model.origin = Some(Origin::of_artifact(reference, &artifact));
        let files = MODEL_ALONE.into_iter().flat_map(|role| layers.all(role));
        let hashes = files.map(|it| Location::Sha256(it.digest().digest().into()));
        let record = Record::new(&model, hashes)?;
        received.keep()?;
        if layers.iter().any(|(role, _)| !MODEL_ALONE.contains(&role)) {
            tracing::warn!(
                "{reference} has more than a model, such as a template or settings; `nearmetal vm pull` takes all of it"
            );
        }
        self.publish(|| Ok(record), as_name)
    }
}
