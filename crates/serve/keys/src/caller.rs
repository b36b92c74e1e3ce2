//! The caller of a request, and its permissions.

use std::sync::Arc;

use prompts::Tenant;

use crate::Key;

pub(crate) const OWNER: &str = "owner";
pub(crate) const ANONYMOUS: &str = "anonymous";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    /// A caller on the home's own socket.
    Owner,
    /// A caller on this host, with no key.
    Anonymous {
        /// Whether there are no keys, and so no other clients.
        alone: bool,
    },
    Key(Arc<Key>),
}

impl Caller {
    /// The caller's client name in the ledger.
    pub fn name(&self) -> &str {
        match self {
            Self::Owner => OWNER,
            Self::Anonymous { .. } => ANONYMOUS,
            Self::Key(key) => key.name.as_str(),
        }
    }

    /// The owner of the caller's prompts. Callers without a key cannot be told apart, so they share one.
    pub fn tenant(&self) -> Tenant {
        match self {
            Self::Anonymous { alone: true } => Tenant::keyless(),
            Self::Owner | Self::Anonymous { .. } => Tenant(self.name().into()),
            Self::Key(key) => key.tenant(),
        }
    }

    pub fn is_admin(&self) -> bool {
        match self {
            Self::Owner => true,
            Self::Anonymous { .. } => false,
            Self::Key(key) => key.grant.admin,
        }
    }

    /// The only client whose usage the caller may see; `None` if it may see everyone's.
    pub fn sees_only(&self) -> Option<&str> {
        let sees_all = match self {
            Self::Owner => true,
            Self::Anonymous { alone } => *alone,
            Self::Key(key) => key.grant.admin || key.grant.monitor,
        };
        (!sees_all).then(|| self.name())
    }

    /// The targets that the caller may use. Empty means all.
    pub fn targets(&self) -> &[String] {
        match self {
            Self::Key(key) => &key.grant.targets,
            _ => &[],
        }
    }

    pub fn may_use(&self, target: &str) -> bool {
        self.targets().is_empty() || self.targets().iter().any(|allowed| allowed == target)
    }
}
