//! Other OpenAI-compatible endpoints that requests may go to.

use std::path::PathBuf;

use files::{Format, Lock};
use http::Uri;
use serde::{Deserialize, Serialize};

use crate::{Error, Home, check_name};

const FORMAT: Format = Format {
    version: 1,
    remedy: "fix it, or delete it and add the remotes again",
};
const MAX_TEXT_BYTES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    pub name: String,
    /// The base URL, which comes before `/chat/completions`.
    pub url: String,
    pub model: String,
    /// The gateway's environment variable that holds the key. The key itself is never stored.
    pub key_env: Option<String>,
}

impl Remote {
    pub fn new(name: &str, url: &str, model: &str, key_env: Option<&str>) -> Result<Self, Error> {
        check_name(name)?;
        let model = model.trim();
        if !(1..=MAX_TEXT_BYTES).contains(&model.len()) || model.contains(char::is_control) {
            return Err(Error::Model);
        }
        // Many keys would pass for a variable, were it not for their length and mixed case.
        let is_variable = |text: &str| {
            let is_like_a_key = text.len() > 32 && text.contains(char::is_lowercase);
            text.len() <= MAX_TEXT_BYTES
                && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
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

/// The base URL in `text`. People paste a host, a base URL, or the whole address of the chat route.
fn base_url(text: &str) -> Option<String> {
    let uri: Uri = text.parse().ok()?;
    let (scheme, authority) = (uri.scheme_str()?, uri.authority()?);
    let is_plain = matches!(scheme, "http" | "https")
        && text.len() <= MAX_TEXT_BYTES
        && !text.contains(['?', '#'])
        && !authority.as_str().contains('@')
        && !authority.host().is_empty()
        && (authority.port().is_some() || authority.as_str() == authority.host());
    let path = api_base_path(uri.path(), &["/chat/completions"]);
    is_plain.then(|| format!("{scheme}://{authority}{path}"))
}

/// The API's base in the path of a pasted URL: `/v1` for an empty path, or the path less one of `routes`.
pub fn api_base_path<'a>(path: &'a str, routes: &[&str]) -> &'a str {
    let path = path.trim_end_matches('/');
    let base = routes.iter().find_map(|route| path.strip_suffix(route));
    base.unwrap_or(if path.is_empty() { "/v1" } else { path })
}

/// A home's remotes. A reader sees the file before a change or after it.
#[derive(Debug)]
pub struct Remotes(PathBuf);

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    remotes: Vec<Remote>,
}

impl Remotes {
    pub fn new(home: &Home) -> Self {
        Self(home.dir.join("remotes.json"))
    }

    pub fn list(&self) -> Result<Vec<Remote>, Error> {
        let file: Option<File> = FORMAT.read(&self.0)?;
        Ok(file.map_or_else(Vec::new, |file| file.remotes))
    }

    pub fn get(&self, name: &str) -> Result<Option<Remote>, Error> {
        let mut remotes = self.list()?.into_iter();
        Ok(remotes.find(|remote| remote.name.eq_ignore_ascii_case(name)))
    }

    pub(crate) fn add(&self, remote: Remote) -> Result<(), Error> {
        self.change(&remote.name.clone(), |remotes, found| match found {
            Some(at) => Err(Error::RemoteExists(remotes.swap_remove(at).name)),
            None => {
                remotes.push(remote);
                Ok(())
            }
        })
    }

    pub(crate) fn remove(&self, name: &str) -> Result<(), Error> {
        self.change(name, |remotes, found| {
            remotes.remove(found.ok_or_else(|| Error::UnknownRemote(name.into()))?);
            Ok(())
        })
    }

    /// Edits the list under its lock. `edit` is given the index of `name`, if that is in the list.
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
            version: FORMAT.version,
            remotes,
        };
        let json = serde_json::to_value(file).expect("it is only text");
        Ok(files::rewrite_json(&self.0, &json)?)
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
        let (remotes, newer) = (
            Remotes(home.path().join("remotes.json")),
            r#"{"version": 2, "remotes": 1}"#,
        );
        std::fs::write(&remotes.0, newer).unwrap();
        let added = remotes.add(Remote::new("a", "http://a", "m", None).unwrap());
        assert!(added.unwrap_err().to_string().contains("version 2"));
        assert_eq!(std::fs::read_to_string(&remotes.0).unwrap(), newer);
    }
}
