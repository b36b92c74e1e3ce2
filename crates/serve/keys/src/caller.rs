//! Who is asking, and what they may do.

use std::sync::Arc;

use crate::Key;

pub(crate) const OWNER: &str = "owner";
pub(crate) const ANONYMOUS: &str = "anonymous";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    /// Came through the home's own socket.
    Owner,
    /// Came from this host, with no key.
    Anonymous {
        /// There are no keys, and so no other clients.
        alone: bool,
    },
    Key(Arc<Key>),
}

impl Caller {
    /// The client, in the ledger.
    pub fn name(&self) -> &str {
        match self {
            Self::Owner => OWNER,
            Self::Anonymous { .. } => ANONYMOUS,
            Self::Key(key) => key.name.as_str(),
        }
    }

    pub fn is_admin(&self) -> bool {
        match self {
            Self::Owner => true,
            Self::Anonymous { .. } => false,
            Self::Key(key) => key.grant.admin,
        }
    }

    /// The one client whose usage it may see; `None` if it may see everyone's.
    pub fn sees_only(&self) -> Option<&str> {
        let sees_all = match self {
            Self::Owner => true,
            Self::Anonymous { alone } => *alone,
            Self::Key(key) => key.grant.admin || key.grant.monitor,
        };
        (!sees_all).then(|| self.name())
    }

    /// The targets that it is held to. Empty for all.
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
