//! `keys.json`, which only the home's owner can read.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use files::{At, Lock};
use serde::Deserialize;
use serde_json::json;

use crate::{Error, Grant, Key, Name};

const VERSION: u32 = 1;

#[derive(Debug)]
pub struct Store {
    pub(crate) path: PathBuf,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Deserialize)]
struct Contents {
    keys: Vec<Key>,
}

impl Store {
    pub fn new(home: &Path) -> Self {
        Self {
            path: home.join("keys.json"),
        }
    }

    pub fn list(&self) -> Result<Vec<Key>, Error> {
        self.open()?.map_or(Ok(Vec::new()), |file| self.read(&file))
    }

    /// Returns the secret.
    pub fn add(&self, name: Name, grant: Grant) -> Result<String, Error> {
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

    /// Returns the new secret. The limits, and what was spent of them, stay.
    pub fn rotate(&self, name: &Name) -> Result<String, Error> {
        self.change(|keys| position(keys, name).and_then(|index| keys[index].renew()))
    }

    pub fn set(&self, name: &Name, edit: impl FnOnce(&mut Grant)) -> Result<(), Error> {
        self.change(|keys| position(keys, name).map(|index| edit(&mut keys[index].grant)))
    }

    pub fn remove(&self, name: &Name) -> Result<(), Error> {
        self.change(|keys| position(keys, name).map(|index| drop(keys.remove(index))))
    }

    fn change<T>(&self, edit: impl FnOnce(&mut Vec<Key>) -> Result<T, Error>) -> Result<T, Error> {
        let _alone = Lock::acquire(&self.path.with_extension("lock"), "another change of keys")?;
        let mut keys = self.list()?;
        let result = edit(&mut keys)?;
        let contents = json!({"version": VERSION, "keys": keys});
        files::write_atomic(&self.path, format!("{contents:#}\n"))?;
        Ok(result)
    }

    pub(crate) fn open(&self) -> Result<Option<File>, Error> {
        match File::open(&self.path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            file => Ok(Some(file.at("read", &self.path)?)),
        }
    }

    pub(crate) fn read(&self, file: &File) -> Result<Vec<Key>, Error> {
        let text = io::read_to_string(file).at("read", &self.path)?;
        let text = text.trim_start_matches('\u{feff}');
        let damaged = |cause| Error::Damaged {
            path: self.path.clone(),
            cause,
        };
        let Versioned { version } = serde_json::from_str(text).map_err(damaged)?;
        if version > VERSION {
            return Err(Error::Newer {
                path: self.path.clone(),
                found: version,
                known: VERSION,
            });
        }
        let Contents { keys } = serde_json::from_str(text).map_err(damaged)?;
        Ok(keys)
    }
}

fn position(keys: &[Key], name: &Name) -> Result<usize, Error> {
    keys.iter()
        .position(|key| key.name == *name)
        .ok_or_else(|| Error::Unknown(name.clone()))
}
