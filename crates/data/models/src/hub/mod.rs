//! A client for the Hugging Face hub, or a mirror of it.

mod choose;
mod error;
mod file;
mod reference;
mod repository;

use std::{env, fmt};

use net::Download;

pub(crate) use choose::{Choice, choose};
pub use error::Error;
pub(crate) use file::{FileInfo, RemoteFile};
pub(crate) use reference::{DEFAULT_TAG, Reference};
pub(crate) use repository::Repository;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// The hub's endpoint, and the token for it.
#[derive(Clone)]
pub struct Hub {
    endpoint: String,
    token: Option<String>,
}

impl Hub {
    pub fn new(endpoint: &str, token: Option<&str>) -> Self {
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.map(str::to_owned),
        }
    }

    /// The hub that `HF_ENDPOINT` and `HF_TOKEN` describe.
    pub fn from_env() -> Self {
        let variable = |name| {
            let value = env::var(name).ok()?.trim().to_owned();
            (!value.is_empty()).then_some(value)
        };
        // The token that `hf auth login` saved.
        let saved = || {
            let path = variable("HF_TOKEN_PATH")
                .or_else(|| Some(variable("HF_HOME")? + "/token"))
                .or_else(|| Some(variable("XDG_CACHE_HOME")? + "/huggingface/token"))
                .or_else(|| Some(variable("HOME")? + "/.cache/huggingface/token"));
            let token = std::fs::read_to_string(path?).ok()?.trim().to_owned();
            (!token.is_empty()).then_some(token)
        };
        Self::new(
            variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or(DEFAULT_ENDPOINT),
            variable("HF_TOKEN").or_else(saved).as_deref(),
        )
    }

    /// Builds a request. Nothing else does, so the token goes nowhere but to the endpoint.
    fn download(&self, route: &str) -> Download {
        let download = Download::new(self.url(route));
        match &self.token {
            Some(token) => download.bearer(token),
            None => download,
        }
    }

    fn url(&self, route: &str) -> String {
        format!("{}/{route}", self.endpoint)
    }
}

// Not derived, to keep the token out of logs.
impl fmt::Debug for Hub {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Hub")
            .field("endpoint", &self.endpoint)
            .finish_non_exhaustive()
    }
}
