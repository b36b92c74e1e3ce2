//! `keys.json`, which only the home's owner can read.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use files::{At, Format, Lock};
use serde::Deserialize;
use serde_json::json;

use crate::{Error, Key, Name, Permissions};

const FORMAT: Format = Format {
    version: 1,
    remedy: "restore it from a backup, or remove it and add the keys again",
};

#[derive(Debug)]
pub struct KeyStore {
    pub(crate) path: PathBuf,
}

#[derive(Deserialize)]
struct KeysFile {
    keys: Vec<Key>,
}

impl KeyStore {
    pub fn new(home: &Path) -> Self {
        Self {
            path: home.join("keys.json"),
        }
    }

    pub fn list(&self) -> Result<Vec<Key>, Error> {
        self.open()?.map_or(Ok(Vec::new()), |file| self.read(&file))
    }

    /// Adds a key and returns its secret.
    pub fn add(&self, name: Name, grant: Permissions) -> Result<String, Error> {
        self.change(|keys| {
            if position(keys, &name).is_ok() {
                return Err(Error::Exists(name));
            }
            let mut key = Key::new(name, grant);
            let secret = key.renew()?;
            keys.push(key);
            Ok(secret)
        })
    }

    /// Gives a key a new secret and returns it. The key keeps its limits and its usage.
    pub fn rotate(&self, name: &Name) -> Result<String, Error> {
        self.change(|keys| position(keys, name).and_then(|index| keys[index].renew()))
    }

    /// Puts a key back as it was listed, with the secret that it had then.
    pub fn put_back(&self, key: Key) -> Result<(), Error> {
        self.change(|keys| position(keys, &key.name).map(|index| keys[index] = key))
    }

    pub fn set(&self, name: &Name, edit: impl FnOnce(&mut Permissions)) -> Result<(), Error> {
        self.change(|keys| position(keys, name).map(|index| edit(&mut keys[index].grant)))
    }

    pub fn remove(&self, name: &Name) -> Result<(), Error> {
        self.change(|keys| position(keys, name).map(|index| drop(keys.remove(index))))
    }

    fn change<T>(&self, edit: impl FnOnce(&mut Vec<Key>) -> Result<T, Error>) -> Result<T, Error> {
        let _lock = Lock::acquire(&self.path.with_extension("lock"), "another change of keys")?;
        let mut keys = self.list()?;
        let result = edit(&mut keys)?;
        let contents = json!({"version": FORMAT.version, "keys": keys});
        // Replacing a link would cut this home off from the keys that it shares with others.
        let linked = self.path.canonicalize();
        files::rewrite_json(linked.as_ref().unwrap_or(&self.path), &contents)?;
        Ok(result)
    }

    pub(crate) fn open(&self) -> Result<Option<File>, Error> {
        match File::open(&self.path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            file => Ok(Some(file.at("read", &self.path)?)),
        }
    }

    pub(crate) fn read(&self, file: &File) -> Result<Vec<Key>, Error> {
        let bytes = files::read_whole(file).at("read", &self.path)?;
        let KeysFile { keys } = FORMAT.parse(&self.path, &bytes)?;
        Ok(keys)
    }
}

fn position(keys: &[Key], name: &Name) -> Result<usize, Error> {
    keys.iter()
        .position(|key| key.name == *name)
        .ok_or_else(|| Error::Unknown(name.clone()))
}
