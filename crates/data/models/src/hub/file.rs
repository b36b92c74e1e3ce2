use std::cell::OnceCell;

use net::{Algorithm, Checksum, Head};

/// A file on the hub. Its path is safe to print, but is never used as a local path.
#[derive(Debug)]
pub(crate) struct RemoteFile {
    pub(crate) path: String,
    /// The size in a listing that gives no hash.
    pub(super) listed_bytes: Option<u64>,
    /// The size and hash, from the listing or else from a `HEAD` request when first needed.
    pub(super) info: OnceCell<FileInfo>,
}

/// The size and hash that a download must match.
#[derive(Debug)]
pub(crate) struct FileInfo {
    pub(crate) bytes: u64,
    pub(super) checksum: Option<Checksum>,
}

/// What the responses to `HEAD` requests say of a file.
#[derive(Debug)]
pub(super) struct Description {
    pub(super) bytes: Option<u64>,
    /// A hash that is known to be one.
    pub(super) checksum: Option<Checksum>,
    /// An ETag that looks like an MD5 or a SHA-1. Some servers make it of the file's date.
    pub(super) etag: Option<Checksum>,
}

impl RemoteFile {
    /// Refuses names that could redirect a request or take over a terminal.
    pub(super) fn new(path: String, listed: Option<FileInfo>) -> Option<Self> {
        let plain =
            |part: &str| !matches!(part, "" | "." | "..") && !part.contains(char::is_control);
        path.split('/').all(plain).then(|| Self {
            path,
            listed_bytes: listed.as_ref().map(|info| info.bytes),
            info: listed
                .filter(|info| info.checksum.is_some())
                .map_or_else(OnceCell::new, OnceCell::from),
        })
    }
}

impl FileInfo {
    /// The SHA-256, which the hub gives for large files.
    pub(crate) fn sha256(&self) -> Option<&str> {
        let checksum = self.checksum.as_ref().filter(|it| is_sha256(it));
        checksum.map(Checksum::hex)
    }
}

impl Description {
    /// Reads the hub's own response.
    pub(super) fn of_hub(head: &Head) -> Self {
        // A redirect's length and ETag are its own, not the file's.
        let direct = Some(head).filter(|head| !head.redirects());
        let size = head.get("x-linked-size");
        let size = size.or_else(|| direct?.get("content-length"));
        let etag = direct.and_then(|head| head.tag("etag"));
        let known = [
            direct.and_then(Head::checksum),
            etag.clone().filter(is_sha256),
            head.tag("x-linked-etag"),
        ];
        Self {
            bytes: size.and_then(|size| size.parse().ok()),
            checksum: known.into_iter().flatten().max_by_key(Checksum::algorithm),
            etag: etag.filter(|it| !is_sha256(it)),
        }
    }

    /// Fills the gaps from the response at the end of a redirect.
    pub(super) fn or_of_cdn(self, head: &Head) -> Self {
        let size = || head.get("content-length")?.parse().ok();
        Self {
            bytes: self.bytes.or_else(size),
            checksum: self.checksum.or_else(|| head.checksum()),
            // The hub's CDN has ETags that are as long as a SHA-256, and are another hash.
            etag: head.tag("etag").filter(|it| !is_sha256(it)),
        }
    }
}

fn is_sha256(checksum: &Checksum) -> bool {
    checksum.algorithm() == Algorithm::Sha256
}
