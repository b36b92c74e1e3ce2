//! The names that a fleet answers to: the home's, and before those, the ones that only this process
//! knows. Those are the files that `serve` was given, and clones.

use std::path::PathBuf;
use std::time::Duration;

use home::{Destination, Home, Idle, Registry, Remotes, Settings, Target};
use parking_lot::Mutex;
use plan::Capacity;
use scheduler::Scheduler;

use crate::Error;

/// The idle time of a VM that a request has started. One that `serve` was given has none.
const DEFAULT_IDLE: Duration = Duration::from_secs(5 * 60);

/// How a clone differs from the fleet's other VMs.
#[derive(Clone, Debug, Default)]
pub struct CloneOptions {
    /// The clone neither resumes from a boot snapshot nor leaves one.
    pub is_cold: bool,
    /// A scheduler in place of the fleet's.
    pub scheduler: Option<Scheduler>,
    /// The most that is chosen for the clone, so that all of a command's clones fit and are alike.
    pub capacity: Option<Capacity>,
    /// Where the clone's prompts are kept on disk. Without a folder they end with the clone.
    pub prompts_folder: Option<PathBuf>,
}

#[derive(Debug)]
pub struct Catalog {
    pub home: Home,
    /// The settings of plain models. A named VM has its own.
    settings: Settings,
    /// The names of all that `serve` was given, each once.
    given: Vec<String>,
    /// The plain models among those, each with the user's word for it.
    models: Vec<(String, Target)>,
    pub(crate) clones: Mutex<Vec<(Target, CloneOptions)>>,
}

impl Catalog {
    pub fn new(home: Home, settings: Settings) -> Self {
        Self {
            home,
            settings,
            given: Vec::new(),
            models: Vec::new(),
            clones: Mutex::default(),
        }
    }

    /// Adds one of the targets that `serve` was given, which the user called `word`.
    pub fn give(&mut self, word: &str, destination: Destination) -> Result<(), Error> {
        let name = destination.name().to_owned();
        if let Some(target) = destination
            .target()
            .filter(|target| target.record.is_none())
        {
            let other = self.resolve_own(&name);
            if other.is_some_and(|other| other.model.path != target.model.path)
                || Registry::new(&self.home).exists(&name)
            {
                return Err(Error::Duplicate(name));
            }
            self.models.push((self.home.absolute_name(word), target));
        }
        if !self
            .given
            .iter()
            .any(|other| other.eq_ignore_ascii_case(&name))
        {
            self.given.push(name);
        }
        Ok(())
    }

    pub fn given(&self) -> &[String] {
        &self.given
    }

    /// The names of the plain models that `serve` was given.
    pub fn given_models(&self) -> Vec<String> {
        self.models
            .iter()
            .map(|(_, target)| target.name().into())
            .collect()
    }

    /// Finds a name that only this process knows. It reads no file.
    pub fn resolve_own(&self, name: &str) -> Option<Target> {
        let is_it = |(word, target): &&(String, Target)| {
            word == name || target.name().eq_ignore_ascii_case(name)
        };
        let given = self
            .models
            .iter()
            .find(is_it)
            .map(|(_, target)| target.clone());
        given.or_else(|| Some(self.clone_entry(name)?.0))
    }

    pub(crate) fn clone_entry(&self, id: &str) -> Option<(Target, CloneOptions)> {
        self.clones
            .lock()
            .iter()
            .find(|(target, _)| target.id() == id)
            .cloned()
    }

    /// Finds any name, as [`Home::resolve`] does. It blocks.
    pub fn resolve(&self, name: &str) -> Result<Option<Destination>, home::Error> {
        if let Some(own) = self.resolve_own(name) {
            return Ok(Some(own.into()));
        }
        // A stored model has several names, and `serve` may have been given it by another.
        let found = self.home.resolve(name, &self.settings)?;
        match (found, name.strip_suffix(":latest")) {
            (Some(found), _) => Ok(Some(
                self.resolve_own(found.name()).map_or(found, Into::into),
            )),
            // Clients that were made for Ollama add this tag.
            (None, Some(bare)) if !bare.ends_with(":latest") => self.resolve(bare),
            (None, _) => Ok(None),
        }
    }

    /// All that a name can stand for, with what `serve` was given first. It blocks.
    pub fn list(&self) -> Vec<Destination> {
        let given = self
            .given
            .iter()
            .filter_map(|name| self.resolve(name).ok()?);
        let named = Registry::new(&self.home).list().into_iter().flatten();
        let remotes = Remotes::new(&self.home)
            .list()
            .inspect_err(|cause| tracing::warn!("{cause}"));
        let stored = self.home.store.list().into_iter();
        let mut all: Vec<Destination> = Vec::new();
        for found in given
            .chain(named.map(|record| Target::from(record).into()))
            .chain(remotes.into_iter().flatten().map(Destination::Remote))
            .chain(stored.map(|model| Target::new(model, self.settings.clone()).into()))
        {
            if !all
                .iter()
                .any(|other| other.name().eq_ignore_ascii_case(found.name()))
            {
                all.push(found);
            }
        }
        all.sort_by_key(|found| matches!(found, Destination::Remote(_)));
        all
    }

    /// How long the target's VM may go without a request. `None` is for ever.
    pub(crate) fn idle_timeout(&self, target: &Target) -> Option<Duration> {
        match target.settings.idle {
            _ if target.stays_up() => None,
            Some(Idle::After(span)) => Some(span.0),
            None if !self.given.iter().any(|name| name == target.name()) => Some(DEFAULT_IDLE),
            _ => None,
        }
    }
}
