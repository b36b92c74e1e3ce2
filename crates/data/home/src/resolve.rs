//! The name resolver. Named VMs, remotes and stored models share one namespace.

use crate::{Config, Error, Home, Registry, Remote, Remotes, Settings, Target};

/// What a name stands for.
#[derive(Clone, Debug)]
pub enum Destination {
    Vm(Box<Target>),
    Remote(Remote),
}

impl Destination {
    pub fn name(&self) -> &str {
        match self {
            Self::Vm(target) => target.name(),
            Self::Remote(remote) => &remote.name,
        }
    }

    pub fn model(&self) -> &str {
        match self {
            Self::Vm(target) => &target.model.name,
            Self::Remote(remote) => &remote.model,
        }
    }

    pub fn target(self) -> Option<Target> {
        match self {
            Self::Vm(target) => Some(*target),
            Self::Remote(_) => None,
        }
    }
}

impl From<Target> for Destination {
    fn from(target: Target) -> Self {
        Self::Vm(Box::new(target))
    }
}

impl Home {
    /// Finds a named VM, or else a remote, or else a stored model, which gets `settings`.
    /// `name` may come from the network: it never opens a path or starts a download.
    pub fn resolve(&self, name: &str, settings: &Settings) -> Result<Option<Destination>, Error> {
        if let Some(record) = Registry::new(self).get(name)? {
            return Ok(Some(Target::from(record).into()));
        }
        if let Some(remote) = Remotes::new(self).get(name)? {
            return Ok(Some(Destination::Remote(remote)));
        }
        let model = self.store.get(name)?;
        Ok(model.map(|model| Target::new(model, settings.clone()).into()))
    }

    /// The named VM that `name` resolves to, if it resolves to one.
    pub fn named_vm(&self, name: &str) -> Result<Option<Target>, Error> {
        let found = self.resolve(name, &Settings::default())?;
        let target = found.and_then(Destination::target);
        Ok(target.filter(|target| target.record.is_some()))
    }

    /// The name by which a gateway knows a user's argument. A file's path is made absolute, as commands
    /// run anywhere.
    pub fn absolute_name(&self, word: &str) -> String {
        let is_free = matches!(self.resolve(word, &Settings::default()), Ok(None));
        match std::fs::canonicalize(word) {
            Ok(path) if is_free && path.is_file() => path.to_string_lossy().into(),
            _ => word.into(),
        }
    }

    /// Fails if `name` already stands for something.
    pub fn check_unused(&self, name: &str) -> Result<(), Error> {
        let kind = match self.resolve(name, &Settings::default())? {
            None => return Ok(()),
            Some(Destination::Remote(_)) => "remote",
            Some(Destination::Vm(target)) if target.record.is_some() => "VM",
            Some(Destination::Vm(_)) => "model",
        };
        Err(Error::NameTaken {
            name: name.into(),
            kind,
        })
    }

    pub fn add_remote(&self, remote: Remote) -> Result<(), Error> {
        if Remotes::new(self).get(&remote.name)?.is_none() {
            self.check_unused(&remote.name)?;
        }
        Remotes::new(self).add(remote)
    }

    /// Fails if the remote is a fallback, as the gateway would then not start without it.
    pub fn remove_remote(&self, name: &str) -> Result<(), Error> {
        let remote = name.into();
        let is_it = |other: &String| other.eq_ignore_ascii_case(name);
        let mut fallbacks = Config::load(self).unwrap_or_default().fallback.into_iter();
        if let Some((target, _)) = fallbacks.find(|(_, other)| is_it(other.get_ref())) {
            return Err(Error::FallbackInConfig { remote, target });
        }
        let mut records = Registry::new(self).list().into_iter().flatten();
        match records.find(|record| record.fallback.as_ref().is_some_and(is_it)) {
            Some(record) => Err(Error::FallbackOfVm {
                remote,
                vm: record.name,
            }),
            None => Remotes::new(self).remove(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_resolves_in_any_case_and_cannot_be_taken_twice() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::new(dir.path().into(), dir.path().join("cache"));
        let remote = || Remote::new("Cloud", "http://a", "m", None).unwrap();
        home.add_remote(remote()).unwrap();
        let found = home.resolve("cLOUD", &Settings::default()).unwrap();
        assert_eq!(found.unwrap().name(), "Cloud");
        assert!(matches!(
            home.add_remote(remote()),
            Err(Error::RemoteExists(_))
        ));
        let claimed = Registry::new(&home).claim("cloud");
        assert!(matches!(
            claimed,
            Err(Error::NameTaken { kind: "remote", .. })
        ));
    }
}
