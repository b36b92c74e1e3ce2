/// A failed download.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error(
        "cannot download {url}: {cause}; check the network and any proxy settings, then try again"
    )]
    Network { url: String, cause: String },
    #[error("cannot download {url}: the server answered with status {status}")]
    Status { url: String, status: u16 },
    #[error("cannot download {url}: it is larger than the {limit} bytes that are allowed")]
    TooLarge { url: String, limit: u64 },
    #[error(
        "{url} has the {algorithm} {found} instead of {expected}, so it was discarded; \
         try again, and check any mirror or proxy on the way"
    )]
    Hash {
        url: String,
        algorithm: &'static str,
        expected: String,
        found: String,
    },
}
