use terminal::one_line;

/// A failure to read or write an artifact. Each `cause` may quote an archive or a registry.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error("{text:?} is no reference such as registry.example.com/team/model:v1: {cause}")]
    Reference { text: String, cause: String },
    /// The artifact itself is at fault, so nothing of it is worth keeping.
    #[error("{place} is refused: {:.500}", one_line(cause))]
    Refused { place: String, cause: String },
    #[error(
        "cannot reach {host}: {cause}; check the address, the network and any proxy settings{hint}"
    )]
    Unreachable {
        host: String,
        cause: String,
        hint: &'static str,
    },
    #[error("there is no {0}; check the name and the tag")]
    NotFound(String),
    #[error(
        "{host} denies access to {repository}, if that exists: {:.500}",
        one_line(cause)
    )]
    Denied {
        host: String,
        repository: String,
        cause: String,
    },
    #[error("cannot use Docker's credentials in {path}: {:.500}", one_line(cause))]
    Credentials { path: String, cause: String },
    #[error("{host} answered with status {status}: {:.500}", one_line(cause))]
    Status {
        host: String,
        status: u16,
        cause: String,
    },
    #[error("{host} does not act as a registry should: {cause}")]
    Protocol { host: String, cause: String },
    #[error("{0} exists, and is no OCI archive; remove it, or choose another file")]
    Occupied(String),
}

impl Error {
    pub fn refused(place: &(impl ToString + ?Sized), cause: impl ToString) -> Self {
        let (place, cause) = (place.to_string(), cause.to_string());
        Self::Refused { place, cause }
    }
}
