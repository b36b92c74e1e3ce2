//! Why a key cannot be changed, and why a request is refused.

use std::time::Duration;

use crate::{Name, RateLimit};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "there is already a key called {0}; `nearmetal key rotate` gives it a new secret, and `nearmetal key set` new limits"
    )]
    Exists(Name),
    #[error("there is no key called {0}; `nearmetal key ls` lists them")]
    Unknown(Name),
    #[error("the system has no random numbers for a key: {0}")]
    Random(getrandom::Error),
    #[error(transparent)]
    Files(#[from] files::Error),
}

/// Why a caller is denied. The messages go to unknown clients, so they reveal nothing of the host.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denied {
    #[error(
        "this gateway needs a key, as `Authorization: Bearer KEY` or `x-api-key: KEY`; `nearmetal key add NAME` makes one"
    )]
    Missing,
    #[error(
        "the key is wrong, or has been rotated or removed; `nearmetal key add NAME` makes a new one"
    )]
    Unknown,
    #[error("the gateway cannot read its keys; `nearmetal key ls` says why")]
    Unreadable,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the key {name} has reached its {flag} limit of {limit}; try again in {} s", retry_after.as_secs())]
pub struct RateLimited {
    pub name: Name,
    /// The option of `key add` that set the limit.
    pub flag: &'static str,
    pub limit: RateLimit,
    /// The time to wait, in whole seconds and at least one.
    pub retry_after: Duration,
}
