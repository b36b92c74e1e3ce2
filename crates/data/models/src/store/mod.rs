//! The model store: resolves names, paths and references, and keeps the models that were pulled.
//!
//! Readers take no lock. Blobs and records appear by renaming, a blob before its record, and a
//! record goes before its blobs. So a crash at any moment leaves a model whole or unlisted.

mod converted;
mod fetch;
mod folder;
mod import;
mod layout;
mod preview;
mod receive;
mod record;
mod registry;
mod remove;
mod source;

use std::path::Path;

use files::Lock;

use crate::gguf::ShardName;
use crate::hub::{Hub, Reference};
use crate::{Error, Model, Task};
use folder::Folder;
pub use import::Imported;
pub use layout::BlobKind;
use layout::Layout;
pub use preview::Preview;
pub use receive::Received;
use record::{Location, Record};
pub use registry::name_of_artifact;
pub use remove::Removal;

const MAX_NAME_BYTES: usize = 200;

/// Quantises the F16 GGUF at the first path into the second, to a type such as `Q4_K_M`.
///
/// Both paths are absolute, and in one private folder that holds nothing else.
pub type Quantize<'a> = dyn Fn(&Path, &Path, &str) -> Result<(), String> + 'a;

/// The models of one home. Any number of threads and processes may use it at once.
#[derive(Clone, Debug)]
pub struct Store {
    layout: Layout,
    hub: Hub,
    /// Whether registries on other hosts are reached without TLS.
    plain_http: bool,
}

/// What a user's model argument refers to.
enum Resolved {
    Stored(Record),
    Local(Model),
    Folder(Folder),
    Hub(Reference),
    Artifact(oci::Reference),
}

impl Store {
    /// The store in `HOME/models`, which pulls from the hub that the environment names.
    pub fn new(home: &Path) -> Self {
        Self::with_hub(home, Hub::from_env())
    }

    pub fn with_hub(home: &Path, hub: Hub) -> Self {
        Self {
            layout: Layout::new(home),
            hub,
            plain_http: false,
        }
    }

    /// The usable models, by name.
    pub fn list(&self) -> Vec<Model> {
        let mut models: Vec<_> = self.load_all().flatten().collect();
        models.sort_by_cached_key(|model| model.name.to_ascii_lowercase());
        models
    }

    /// The error of each model that [`list`](Self::list) leaves out.
    pub fn problems(&self) -> Vec<Error> {
        self.load_all().filter_map(Result::err).collect()
    }

    fn load_all(&self) -> impl Iterator<Item = Result<Model, Error>> {
        let records = self.records().into_iter();
        records.map(|record| record?.model(&self.layout))
    }

    /// A stored model, by name or reference. It never takes `name` for a path, so the name may
    /// come from the network.
    pub fn get(&self, name: &str) -> Result<Option<Model>, Error> {
        let record = match (Reference::parse(name), registry::parse(name)) {
            (Some(reference), _) => self.pulled(&reference)?,
            (_, Ok(Some(reference))) => self.pulled_artifact(&reference)?,
            _ => self.named(name)?,
        };
        record.map(|record| record.model(&self.layout)).transpose()
    }

    /// Resolves a stored name, else a GGUF's path, else a reference. It never uses the network.
    ///
    /// `None` means that `model` is a reference that has yet to be pulled.
    pub fn find(&self, model: &str) -> Result<Option<Model>, Error> {
        match self.resolve(model)? {
            Resolved::Stored(record) => record.model(&self.layout).map(Some),
            Resolved::Local(model) => Ok(Some(model)),
            Resolved::Folder(_) => Err(Error::NotConverted(model.to_owned())),
            Resolved::Hub(_) | Resolved::Artifact(_) => self.get(model),
        }
    }

    /// Stores `model`, unless it is stored already. A local file is copied into the store.
    ///
    /// `as_name` replaces any model of that name.
    pub fn pull(
        &self,
        model: &str,
        as_name: Option<&str>,
        quantize: &Quantize<'_>,
    ) -> Result<Model, Error> {
        if let Some(name) = as_name {
            check_name(name)?;
            self.replaceable(name)?;
        }
        match self.resolve(model)? {
            Resolved::Stored(record) => self.publish(|| Ok(record), as_name),
            Resolved::Local(model) => self.register(&model, as_name),
            Resolved::Folder(folder) => self.pull_folder(&folder, as_name, quantize),
            Resolved::Hub(reference) => self.pull_reference(&reference, as_name, quantize),
            Resolved::Artifact(reference) => self.pull_artifact(&reference, as_name),
        }
    }

    /// Gives a stored model a projector that has been imported.
    pub fn set_projector(&self, name: &str, projector: &Imported) -> Result<Model, Error> {
        let record = || {
            let record = self.named(name)?;
            let mut record = record.ok_or_else(|| Error::NotStored(name.to_owned()))?;
            record.set_projector(projector)?;
            Ok(record)
        };
        self.publish(record, None)
    }

    fn resolve(&self, text: &str) -> Result<Resolved, Error> {
        if let Some(reference) = registry::parse(text)? {
            return Ok(Resolved::Artifact(reference));
        }
        let reference = Reference::parse(text);
        if reference.is_none()
            && let Some(record) = self.named(text)?
        {
            return Ok(Resolved::Stored(record));
        }
        if reference.is_none()
            && let Some(folder) = Folder::parse(text)
        {
            return Ok(Resolved::Folder(folder));
        }
        let path = Path::new(text);
        let like_gguf = text.to_ascii_lowercase().ends_with(".gguf");
        match reference {
            _ if path.is_file() => local(path),
            // `models/m.gguf` is a mistyped path far more often than it is a repository.
            Some(_) if like_gguf && !Reference::is_explicit(text) => {
                Err(Error::NoFile(text.into()))
            }
            // A folder is no GGUF, so a clone of a repository does not hide the repository.
            Some(reference) => Ok(Resolved::Hub(reference)),
            None if text.contains("://") => Err(Error::Unknown(text.to_owned())),
            // An error other than absence is reported by reading the file.
            None if path.try_exists().unwrap_or(true) => local(path),
            None if like_gguf || text.starts_with(['/', '.', '~']) => {
                Err(Error::NoFile(text.into()))
            }
            None => Err(Error::Unknown(text.to_owned())),
        }
    }

    fn register(&self, model: &Model, as_name: Option<&str>) -> Result<Model, Error> {
        let mut projector = None;
        if as_name.is_none() {
            check_name(&model.name)?;
            let old = self.claim_name(&model.name, &model.path)?;
            projector = old.and_then(|old| old.projector(&self.layout));
        }
        let with_projector = projector.map(|path| model.clone().with_projector(&path));
        let (copy, blobs) =
            self.import_model(with_projector.transpose()?.as_ref().unwrap_or(model))?;
        let locations = blobs.iter().map(|it| Location::Sha256(it.sha256.clone()));
        let mut record = Record::new(&copy, locations)?;
        record.source = Some(model.path.clone());
        self.publish(|| Ok(record), as_name)
    }

    fn pull_reference(
        &self,
        reference: &Reference,
        as_name: Option<&str>,
        quantize: &Quantize<'_>,
    ) -> Result<Model, Error> {
        // A stored model must not wait for a pull of another quantisation.
        if let Some(record) = self.reusable(reference)? {
            return self.publish(|| Ok(record), as_name);
        }
        let repository = &reference.repository;
        let waiting_for = format!("another pull of {repository}");
        let _lock = Lock::acquire(&self.layout.lock(repository), &waiting_for)?;
        if let Some(record) = self.reusable(reference)? {
            return self.publish(|| Ok(record), as_name);
        }
        let fetched = fetch::model(&self.layout, &self.hub, reference, quantize)?;
        let model = self.publish(|| fetched.move_to_blobs(&self.layout), as_name)?;
        let staging = self.layout.staging(repository);
        files::remove(&staging.join("work"))?;
        // The folders stay if they hold a partial download of another tag.
        for folder in [staging.join("downloads"), staging] {
            drop(std::fs::remove_dir(folder));
        }
        Ok(model)
    }

    /// Makes and saves a record under the store's lock, so that no prune comes in between.
    fn publish(
        &self,
        make: impl FnOnce() -> Result<Record, Error>,
        as_name: Option<&str>,
    ) -> Result<Model, Error> {
        let _lock = self.lock()?;
        let mut record = make()?;
        if let Some(name) = as_name {
            name.clone_into(&mut record.name);
        }
        let model = record.model(&self.layout)?;
        let replaced = self.get(&record.name).ok().flatten();
        record.save(&self.layout)?;
        if let Some(old) = replaced.filter(|old| old.name.eq_ignore_ascii_case(&model.name)) {
            for file in old
                .files()
                .filter(|&file| model.files().all(|it| it != file))
            {
                let (name, file) = (&model.name, file.display());
                tracing::info!("Replaced {name}; its file stays at {file}, at least until `prune`");
            }
        }
        Ok(model)
    }

    fn lock(&self) -> Result<Lock, Error> {
        let path = self.layout.store_lock();
        Ok(Lock::acquire(&path, "another change to the store")?)
    }

    fn named(&self, name: &str) -> Result<Option<Record>, Error> {
        Record::load(&self.layout.record(name))
    }

    /// The record that a pull may overwrite. A damaged record is `None`, a newer one an error.
    fn replaceable(&self, name: &str) -> Result<Option<Record>, Error> {
        match self.named(name) {
            Err(Error::Files(files::Error::Damaged { .. })) => Ok(None),
            result => result,
        }
    }

    /// Fails if `name` is that of a model from elsewhere, and returns its record if that is from `source`.
    /// Many files are called `model.gguf`, so a name that nobody chose replaces only its own model.
    fn claim_name(&self, name: &str, source: &Path) -> Result<Option<Record>, Error> {
        match self.replaceable(name)? {
            Some(old) if old.is_from(source, &self.layout) => Ok(Some(old)),
            Some(old) if old.model(&self.layout).is_ok() => Err(Error::NameTaken(name.into())),
            _ => Ok(None),
        }
    }

    /// The record of `reference`, under its own name or a name that the user chose.
    fn pulled(&self, reference: &Reference) -> Result<Option<Record>, Error> {
        let own = self.named(&reference.to_string())?;
        Ok(self.best_record(reference, own))
    }

    /// The record for `reference`, given the one under its `own` name.
    fn best_record(&self, reference: &Reference, own: Option<Record>) -> Option<Record> {
        match own {
            // An embedder's default is not Q4_K_M, and a later pull of that must not change its vectors.
            Some(own) if reference.tag.is_none() && own.task != Task::Generation => {
                self.renamed(reference).or(Some(own))
            }
            own => own.or_else(|| self.renamed(reference)),
        }
    }

    fn renamed(&self, reference: &Reference) -> Option<Record> {
        let records = self.records().into_iter().flatten();
        let candidates = records.filter_map(|record| Some((record.pulled_as(reference)?, record)));
        // The model that an untagged pull chose is stored under its real tag.
        let best = candidates.min_by_key(|(name, record)| (!record.untagged, *name != record.name));
        best.map(|(_, record)| record)
    }

    /// A record for `reference`, under its own name, if its file is here already.
    fn reusable(&self, reference: &Reference) -> Result<Option<Record>, Error> {
        let own = self.replaceable(&reference.to_string())?;
        let Some(mut record) = self.best_record(reference, own) else {
            return Ok(None);
        };
        if let Some(name) = record.pulled_as(reference) {
            record.name = name;
        }
        Ok(record.is_usable(&self.layout)?.then_some(record))
    }

    fn records(&self) -> Vec<Result<Record, Error>> {
        match self.layout.all_records() {
            Ok(paths) => paths
                .iter()
                .filter_map(|path| Record::load(path).transpose())
                .collect(),
            Err(error) => vec![Err(error.into())],
        }
    }
}

fn local(path: &Path) -> Result<Resolved, Error> {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let name = ShardName::parse(&file_name).map_or(&*stem, |shard| shard.prefix);
    Model::at(name, path).map(Resolved::Local)
}

/// Validates a chosen name. It has no slash, so it can never be taken for a reference.
fn check_name(name: &str) -> Result<(), Error> {
    let valid = (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with('-')
        && !name.contains(|c: char| c == '/' || c.is_control());
    if !valid {
        return Err(Error::BadName(name.to_owned()));
    }
    Ok(())
}
