//! A file on the hub, and what the hub says of it.

use std::cell::OnceCell;

use net::Head;

/// A file on the hub. Its path is safe to print, but never becomes a local one.
#[derive(Debug)]
pub(crate) struct RemoteFile {
    pub(crate) path: String,
    /// A listing gives this with the path. Without one, the repository asks when it has to know.
    pub(super) info: OnceCell<FileInfo>,
}

/// What a download of a file must match.
#[derive(Debug)]
pub(crate) struct FileInfo {
    pub(crate) bytes: u64,
    /// The hub knows it for large files.
    pub(crate) sha256: Option<String>,
}

impl RemoteFile {
    /// Refuses names that could redirect a request or take over a terminal.
    pub(super) fn new(path: String, info: Option<FileInfo>) -> Option<Self> {
        let plain =
            |part: &str| !matches!(part, "" | "." | "..") && !part.contains(char::is_control);
        path.split('/').all(plain).then(|| Self {
            path,
            info: info.map_or_else(OnceCell::new, OnceCell::from),
        })
    }
}

impl FileInfo {
    /// `hash` may be something else: Git's for a small file, or asterisks in a gated repository.
    pub(super) fn new(bytes: u64, hash: Option<&str>) -> Self {
        let sha256 = hash.filter(|hash| is_hex(hash, 64)).map(str::to_owned);
        Self { bytes, sha256 }
    }

    /// From the hub's own answer about a file, if that gives its size.
    pub(super) fn of_head(head: &Head) -> Option<Self> {
        // A redirect's length and tag are its own, not the file's.
        let direct = |name| head.get(name).filter(|_| !head.redirects());
        let size = head.get("x-linked-size").or(direct("content-length"))?;
        let tag = head.get("x-linked-etag").or(direct("etag"));
        let hash = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        Some(Self::new(size.parse().ok()?, hash))
    }
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
