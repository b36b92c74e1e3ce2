//! Other OpenAI-compatible endpoints that requests may go to.

mod connections;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use axum::http::Uri;
use files::{At, Lock};
use serde::{Deserialize, Serialize};

pub(crate) use connections::Connections;

const VERSION: u64 = 1;
const MAX_NAME_BYTES: usize = 64;
const MAX_TEXT_BYTES: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "a remote's name has 1 to {MAX_NAME_BYTES} letters, digits and . _ - and starts with a letter or a digit"
    )]
    Name,
    #[error(
        "--url must be an http or https address with no password and no query, such as https://api.example.com/v1"
    )]
    Url,
    #[error("--model must be the remote's own name for a model")]
    Model,
    // The value is not repeated, as it may be the key.
    #[error(
        "--key-env takes the name of an environment variable, such as MY_API_KEY, and not the key"
    )]
    KeyEnv,
    #[error("there is a remote {0} already; remove it first with `nearmetal remote rm {0}`")]
    Exists(String),
    #[error("{0} is the name of a remote; choose another")]
    Taken(String),
    #[error("there is no remote {0:?}; `nearmetal remote ls` lists them")]
    Unknown(String),
    #[error("{} is damaged: {cause}; mend it, or delete it and add the remotes again", path.display())]
    Damaged {
        path: PathBuf,
        cause: serde_json::Error,
    },
    #[error("{} has version {version}, which is newer than this nearmetal reads; upgrade it", path.display())]
    Newer { path: PathBuf, version: u64 },
    #[error(transparent)]
    Files(#[from] files::Error),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    pub name: String,
    /// What comes before `/chat/completions`.
    pub url: String,
    pub model: String,
    /// The gateway's environment variable that holds the key. The key itself is never stored.
    pub key_env: Option<String>,
}

impl Remote {
    pub fn new(name: &str, url: &str, model: &str, key_env: Option<&str>) -> Result<Self, Error> {
        let is_word = |text: &str, flags: &str, most| {
            text.len() <= most
                && (text.chars()).all(|c| c.is_ascii_alphanumeric() || flags.contains(c))
        };
        if !is_word(name, "._-", MAX_NAME_BYTES) || !name.starts_with(char::is_alphanumeric) {
            return Err(Error::Name);
        }
        let model = model.trim();
        if !(1..=MAX_TEXT_BYTES).contains(&model.len()) || model.contains(char::is_control) {
            return Err(Error::Model);
        }
        // Many keys would pass for a variable, were it not for their length and mixed case.
        let is_variable = |text: &str| {
            let is_like_a_key = text.len() > 32 && text.contains(char::is_lowercase);
            is_word(text, "_", MAX_TEXT_BYTES)
                && text.starts_with(|c: char| !c.is_ascii_digit())
                && !is_like_a_key
        };
        if !key_env.is_none_or(is_variable) {
            return Err(Error::KeyEnv);
        }
        Ok(Self {
            name: name.into(),
            url: base_url(url.trim()).ok_or(Error::Url)?,
            model: model.into(),
            key_env: key_env.map(Into::into),
        })
    }
}

/// People paste a host, a base URL, or the whole address of the chat route.
fn base_url(text: &str) -> Option<String> {
    let uri: Uri = text.parse().ok()?;
    let (scheme, authority) = (uri.scheme_str()?, uri.authority()?);
    let is_plain = matches!(scheme, "http" | "https")
        && text.len() <= MAX_TEXT_BYTES
        && !text.contains(['?', '#'])
        && !authority.as_str().contains('@')
        && !authority.host().is_empty()
        && (authority.port().is_some() || authority.as_str() == authority.host());
    let path = match uri.path().trim_end_matches('/') {
        "" => "/v1",
        path => path.strip_suffix("/chat/completions").unwrap_or(path),
    };
    is_plain.then(|| format!("{scheme}://{authority}{path}"))
}

/// A home's remotes. Readers take no lock, as the file is replaced whole.
#[derive(Debug)]
pub struct Remotes(PathBuf);

#[derive(Serialize, Deserialize)]
struct File<T> {
    version: u64,
    #[serde(default)]
    remotes: T,
}

impl Remotes {
    pub fn new(home: &Path) -> Self {
        Self(home.join("remotes.json"))
    }

    pub fn list(&self) -> Result<Vec<Remote>, Error> {
        let path = || self.0.clone();
        let bytes = match std::fs::read(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            result => result.at("read", &self.0)?,
        };
        let damaged = |cause| Error::Damaged {
            path: path(),
            cause,
        };
        let File::<serde_json::Value> { version, remotes } =
            serde_json::from_slice(&bytes).map_err(damaged)?;
        if version > VERSION {
            return Err(Error::Newer {
                path: path(),
                version,
            });
        }
        serde_json::from_value(remotes).map_err(damaged)
    }

    pub fn get(&self, name: &str) -> Result<Option<Remote>, Error> {
        let mut remotes = self.list()?.into_iter();
        Ok(remotes.find(|remote| remote.name.eq_ignore_ascii_case(name)))
    }

    /// A VM and a remote cannot share a name.
    pub fn check_free(&self, name: &str) -> Result<(), Error> {
        self.get(name)?
            .map_or(Ok(()), |remote| Err(Error::Taken(remote.name)))
    }

    pub fn add(&self, remote: Remote) -> Result<(), Error> {
        self.change(&remote.name.clone(), |remotes, found| match found {
            Some(at) => Err(Error::Exists(remotes.swap_remove(at).name)),
            None => {
                remotes.push(remote);
                Ok(())
            }
        })
    }

    pub fn remove(&self, name: &str) -> Result<(), Error> {
        self.change(name, |remotes, found| {
            remotes.remove(found.ok_or_else(|| Error::Unknown(name.into()))?);
            Ok(())
        })
    }

    /// `edit` is told where in the list `name` is.
    fn change(
        &self,
        name: &str,
        edit: impl FnOnce(&mut Vec<Remote>, Option<usize>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _lock = Lock::acquire(&self.0.with_extension("lock"), "another change of remotes")?;
        let mut remotes = self.list()?;
        let found = (remotes.iter()).position(|remote| remote.name.eq_ignore_ascii_case(name));
        edit(&mut remotes, found)?;
        remotes.sort_by_key(|remote| remote.name.to_ascii_lowercase());
        let file = File {
            version: VERSION,
            remotes,
        };
        let json = serde_json::to_string_pretty(&file).expect("it is only text");
        Ok(files::write_atomic(&self.0, json + "\n")?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_taken_as_people_paste_it() {
        for url in ["", "/", "/v1", "/v1/", "/v1/chat/completions"] {
            let base = base_url(&format!("https://a.example{url}"));
            assert_eq!(base.unwrap(), "https://a.example/v1");
        }
        for url in [
            "a.example",
            "ftp://a",
            "http://me:pw@a",
            "http://a?key=1",
            "http://a:99999",
        ] {
            assert_eq!(base_url(url), None, "{url}");
        }
    }

    #[test]
    fn a_newer_file_is_refused_and_left_alone() {
        let home = tempfile::tempdir().unwrap();
        let (remotes, newer) = (Remotes::new(home.path()), r#"{"version": 2, "remotes": 1}"#);
        std::fs::write(&remotes.0, newer).unwrap();
        let added = remotes.add(Remote::new("a", "http://a", "m", None).unwrap());
        assert!(added.unwrap_err().to_string().contains("version 2"));
        assert_eq!(std::fs::read_to_string(&remotes.0).unwrap(), newer);
    }
}
