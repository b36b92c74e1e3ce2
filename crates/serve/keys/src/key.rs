//! A client's key, as it is stored.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use prompts::Tenant;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::caller::{ANONYMOUS, OWNER};
use crate::{Error, RateLimit};

/// The prefix that tells our secrets from the placeholders that SDKs send without a key.
pub(crate) const PREFIX: &str = "nm-";
/// The prefix that tells the tenants of keys from those of callers without one.
pub(crate) const TENANT_PREFIX: &str = "key-";
const SECRET_BYTES: usize = 24;
const MAX_NAME_CHARS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    pub name: Name,
    /// The secret's hash. A secret is too random to guess, so a slow hash would only slow requests.
    sha256: String,
    /// The secret's first characters, for finding which client holds it.
    pub hint: String,
    created_unix_ms: u64,
    #[serde(flatten)]
    pub grant: Permissions,
}

/// A key's permissions and rate limits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    /// Whether the key may manage VMs, and see every client's usage.
    pub admin: bool,
    /// Whether the key may see every client's usage.
    pub monitor: bool,
    /// The targets that the key may use. Empty means all.
    pub targets: Vec<String>,
    pub rate: Option<RateLimit>,
    pub tokens: Option<RateLimit>,
}

impl Key {
    /// A key that has no secret until it is [renewed](Self::renew).
    pub(crate) fn new(name: Name, grant: Permissions) -> Self {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            name,
            sha256: String::new(),
            hint: String::new(),
            created_unix_ms: now.as_millis().try_into().unwrap_or(u64::MAX),
            grant,
        }
    }

    pub fn created(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.created_unix_ms)
    }

    /// Generates and returns a new secret, which is stored nowhere.
    pub(crate) fn renew(&mut self) -> Result<String, Error> {
        let mut random = [0; SECRET_BYTES];
        getrandom::fill(&mut random).map_err(Error::Random)?;
        let secret = format!("{PREFIX}{}", hex::encode(random));
        self.sha256 = hash(&secret);
        self.hint = secret[..PREFIX.len() + 4].into();
        Ok(secret)
    }

    /// The owner of the key's prompts. A new secret keeps it, and a new key of the same name does not.
    pub(crate) fn tenant(&self) -> Tenant {
        let hash = hash(&format!("{} {}", self.created_unix_ms, self.name));
        Tenant(format!("{TENANT_PREFIX}{}", &hash[..24]))
    }

    pub(crate) fn hash(&self) -> &str {
        &self.sha256
    }
}

pub(crate) fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// A client's name: any one line of text, except the names of callers that have no key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim();
        if !(1..=MAX_NAME_CHARS).contains(&name.chars().count()) || name.contains(char::is_control)
        {
            return Err(format!(
                "a key's name must be one line of 1 to {MAX_NAME_CHARS} characters"
            ));
        }
        if [OWNER, ANONYMOUS].contains(&name.to_lowercase().as_str()) {
            return Err(format!(
                "the ledger uses `{name}` for callers that have no key; choose another name"
            ));
        }
        Ok(Self(name.into()))
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
