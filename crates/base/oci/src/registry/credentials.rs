//! The credentials that `docker login` has saved, in its config file or with a credential helper.

use std::io::ErrorKind;
use std::path::PathBuf;

use docker_credential::{CredentialRetrievalError, DockerCredential};

use crate::Error;

/// The name that Docker keeps Docker Hub's credentials under.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

pub enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// An OAuth refresh token.
    Identity(String),
    /// There are none, for this reason.
    Missing(String),
}

impl Credentials {
    pub fn find(registry: &str) -> Result<Self, Error> {
        let folder = std::env::var_os("DOCKER_CONFIG").filter(|it| !it.is_empty());
        let default = || std::env::home_dir().unwrap_or_default().join(".docker");
        let path = folder
            .map_or_else(default, PathBuf::from)
            .join("config.json");
        let unusable = |cause: &dyn ToString| Error::Credentials {
            path: path.display().to_string(),
            cause: cause.to_string(),
        };
        let none = || Self::Missing(format!("{} has no credentials for it", path.display()));
        let bytes = match std::fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(none()),
            read => read.map_err(|cause| unusable(&cause))?,
        };
        let text = files::decode(&bytes).map_err(|cause| unusable(&cause))?;
        if text.trim().is_empty() {
            return Ok(none());
        }
        let server = match registry {
            "docker.io" => DOCKER_HUB,
            other => other,
        };
        use CredentialRetrievalError::{
            ConfigReadError, HelperCommunicationError, HelperFailure, NoCredentialConfigured,
        };
        match docker_credential::get_credential_from_reader(text.as_bytes(), server) {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                Ok(Self::Password { user, password })
            }
            Ok(DockerCredential::IdentityToken(token)) => Ok(Self::Identity(token)),
            Err(NoCredentialConfigured) => Ok(none()),
            // A public repository needs no helper, and one that has nothing for a host fails too.
            Err(HelperFailure { helper, stdout, .. }) => {
                Ok(Self::Missing(format!("{helper} says {:?}", stdout.trim())))
            }
            Err(HelperCommunicationError) => Ok(Self::Missing(format!(
                "the credential helper that {} names cannot be run",
                path.display()
            ))),
            Err(ConfigReadError) => Err(unusable(&"it is not the JSON that Docker writes")),
            Err(cause) => Err(unusable(&cause)),
        }
    }

    /// The `Authorization` that has the password.
    pub fn basic(&self) -> Option<String> {
        match self {
            Self::Password { user, password } => Some(net::basic(format!("{user}:{password}"))),
            Self::Identity(_) | Self::Missing(_) => None,
        }
    }

    /// Why access may have been denied.
    pub fn explain(&self) -> String {
        match self {
            Self::Password { user, .. } => format!("the credentials of {user} were sent"),
            Self::Identity(_) => "the saved token was sent".into(),
            Self::Missing(reason) => reason.clone(),
        }
    }
}

// Not derived, to keep the secrets out of logs.
impl std::fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.explain())
    }
}
