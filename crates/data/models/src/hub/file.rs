use std::cell::OnceCell;

use net::Head;

/// A file on the hub. Its path is safe to print, but is never used as a local path.
#[derive(Debug)]
pub(crate) struct RemoteFile {
    pub(crate) path: String,
    /// The size and hash, from the listing or else from a `HEAD` request when first needed.
    pub(super) info: OnceCell<FileInfo>,
}

/// The size and hash that a download must match.
#[derive(Debug)]
pub(crate) struct FileInfo {
    pub(crate) bytes: u64,
    /// The SHA-256, which the hub gives for large files.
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
    /// Ignores a `hash` that is no SHA-256: Git's for a small file, or asterisks for a gated one.
    pub(super) fn new(bytes: u64, hash: Option<&str>) -> Self {
        let sha256 = hash.filter(|hash| is_hex(hash, 64)).map(str::to_owned);
        Self { bytes, sha256 }
    }

    /// Reads the response to a `HEAD` request. `None` if it gives no size.
    pub(super) fn of_head(head: &Head) -> Option<Self> {
        // A redirect's length and ETag are its own, not the file's.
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
