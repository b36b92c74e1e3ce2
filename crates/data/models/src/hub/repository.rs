//! One repository at one commit: its files, and how to fetch them.

use std::fs;
use std::path::{Path, PathBuf};

use files::At;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::file::{FileInfo, RemoteFile, is_hex};
use super::{Error, Hub};

/// What is escaped in a file's path.
const PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');
/// The limit on a response read into memory: a page of a listing, or a file like `tokenizer.json`.
const MAX_DOCUMENT_BYTES: u64 = 64 << 20;
/// The limit on a listing's pages. The hub lists a thousand files a page.
const MAX_PAGES: usize = 20;

/// A repository, pinned to the commit that was newest when it was opened.
#[derive(Debug)]
pub(crate) struct Repository<'a> {
    hub: &'a Hub,
    /// `org/repo`, in its owner's choice of case.
    pub(crate) name: String,
    pub(crate) revision: String,
    pub(crate) files: Vec<RemoteFile>,
    gated: bool,
}

#[derive(Deserialize)]
struct RepoInfo {
    id: String,
    sha: String,
    /// `false`, or the way in which access is granted.
    #[serde(default)]
    gated: serde_json::Value,
    siblings: Option<Vec<Sibling>>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl<'a> Repository<'a> {
    /// Asks the hub for the newest commit of `name` and for its files.
    pub(crate) fn open(hub: &'a Hub, name: &str) -> Result<Self, Error> {
        let mut repository = Self {
            hub,
            name: name.to_owned(),
            revision: String::new(),
            files: Vec::new(),
            gated: false,
        };
        let route = format!("api/models/{name}");
        let (info, _) = repository.call_api::<RepoInfo>(&route)?;
        if !is_hex(&info.sha, 40) {
            return Err(repository.bad_answer(&route, "it names no commit"));
        }
        // A renamed repository keeps the name that the user will look it up by.
        if info.id.eq_ignore_ascii_case(name) {
            repository.name = info.id;
        }
        repository.revision = info.sha;
        repository.gated = info.gated.is_string() || info.gated == true;
        repository.files = match (repository.list(), info.siblings) {
            // Some mirrors serve a commit's files and have no listing of them.
            (Err(Error::Download(net::Error::Status { status: 404, .. })), Some(names)) => names
                .into_iter()
                .filter_map(|name| RemoteFile::new(name.rfilename, None))
                .collect(),
            (listing, _) => listing?,
        };
        Ok(repository)
    }

    pub(crate) fn file(&self, path: &str) -> Option<&RemoteFile> {
        self.files.iter().find(|file| file.path == path)
    }

    /// A file's size and hash, from the listing or else from a `HEAD` request.
    pub(crate) fn info<'f>(&self, file: &'f RemoteFile) -> Result<&'f FileInfo, Error> {
        if let Some(info) = file.info.get() {
            return Ok(info);
        }
        let route = self.route(file);
        let download = self.hub.download(&route);
        let found = download
            .head()
            .and_then(|head| match FileInfo::of_head(&head) {
                Some(info) => Ok(Some(info)),
                // Only the size is taken from where a redirect leads: a CDN's ETag is no SHA-256.
                None => Ok(download.size()?.map(|bytes| FileInfo::new(bytes, None))),
            });
        let found = found.map_err(|error| self.map_error(error))?;
        let info = found.ok_or_else(|| self.bad_answer(&route, "it gives no size"))?;
        Ok(file.info.get_or_init(|| info))
    }

    /// Reads a small file into memory.
    pub(crate) fn read(&self, file: &RemoteFile) -> Result<Vec<u8>, Error> {
        let (route, expected) = (self.route(file), self.info(file)?);
        let document = self.hub.download(&route).read(MAX_DOCUMENT_BYTES);
        let bytes = document.map_err(|error| self.map_error(error))?.bytes;
        let hash_differs = |hash: &String| *hash != hex::encode(Sha256::digest(&bytes));
        if bytes.len() as u64 != expected.bytes
            || expected.sha256.as_ref().is_some_and(hash_differs)
        {
            return Err(self.bad_answer(&route, "it is not the file that was listed"));
        }
        Ok(bytes)
    }

    /// Downloads a file into `folder`, resuming any partial download there.
    pub(crate) fn save(&self, file: &RemoteFile, folder: &Path) -> Result<PathBuf, Error> {
        let (route, expected) = (self.route(file), self.info(file)?);
        let label = format!("Downloading {} {}", self.name, file.path);
        let download = self.hub.download(&route).label(label);
        let (download, dest) = match &expected.sha256 {
            Some(hash) => (download.sha256(hash), folder.join(hash)),
            None => (download, folder.join(hex::encode(Sha256::digest(&route)))),
        };
        download
            .save(&dest)
            .map_err(|error| self.map_error(error))?;
        if fs::metadata(&dest).at("read", &dest)?.len() != expected.bytes {
            return Err(self.bad_answer(&route, "it is not the file that was listed"));
        }
        Ok(dest)
    }

    fn list(&self) -> Result<Vec<RemoteFile>, Error> {
        let tree = format!("api/models/{}/tree/{}", self.name, self.revision);
        let mut route = format!("{tree}?recursive=true");
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let (entries, next_page) = self.call_api::<Vec<TreeEntry>>(&route)?;
            files.extend(entries.into_iter().filter_map(TreeEntry::into_file));
            // Only the cursor is taken from the link: a mirror's links name the original's host.
            match next_page.as_deref().and_then(|url| url.split_once('?')) {
                Some((_, query)) => route = format!("{tree}?{query}"),
                None => return Ok(files),
            }
        }
        Err(self.bad_answer(&tree, format!("it has over {MAX_PAGES} pages")))
    }

    /// Calls the API, and returns the response and the URL of its next page.
    fn call_api<T: DeserializeOwned>(&self, route: &str) -> Result<(T, Option<String>), Error> {
        let document = self.hub.download(route).read(MAX_DOCUMENT_BYTES);
        let document = document.map_err(|error| self.map_error(error))?;
        let answer = serde_json::from_slice(&document.bytes)
            .map_err(|cause| self.bad_answer(route, cause))?;
        Ok((answer, document.next_page))
    }

    fn route(&self, file: &RemoteFile) -> String {
        let path = utf8_percent_encode(&file.path, PATH);
        format!("{}/resolve/{}/{path}", self.name, self.revision)
    }

    fn map_error(&self, error: net::Error) -> Error {
        let net::Error::Status { status, .. } = error else {
            return error.into();
        };
        let repository = self.name.clone();
        match status {
            401 | 403 if self.gated => Error::Gated {
                page: self.hub.url(&repository),
                repository,
                status,
            },
            401 | 403 => Error::Refused { repository, status },
            // Once the repository is known to exist, the URL says better what is missing.
            404 if self.revision.is_empty() => Error::NotFound(repository),
            _ => error.into(),
        }
    }

    fn bad_answer(&self, route: &str, cause: impl ToString) -> Error {
        Error::BadAnswer {
            url: self.hub.url(route),
            cause: cause.to_string(),
        }
    }
}

impl TreeEntry {
    /// The entry as a file. `None` for a folder or an unsafe path.
    fn into_file(self) -> Option<RemoteFile> {
        let info = FileInfo::new(self.size, self.lfs.as_ref().map(|lfs| lfs.oid.as_str()));
        RemoteFile::new(self.path, Some(info)).filter(|_| self.r#type == "file")
    }
}
