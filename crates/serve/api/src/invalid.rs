//! Why a request is refused.

use std::fmt::Display;

/// A fault in a request. Its text names the field and quotes no prompt, so the ledger may keep it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} {reason}", if field.is_empty() { "the body" } else { field })]
pub struct Invalid {
    /// The path of the field, such as `messages[2].role`. It is empty for the whole body.
    pub field: String,
    reason: String,
}

impl Invalid {
    /// `reason` goes on from the field's name, as in "must be a list".
    pub fn new(field: impl Display, reason: impl Display) -> Self {
        Self {
            field: field.to_string(),
            reason: reason.to_string(),
        }
    }

    /// The same fault, as it is seen from the object that has the field `name`.
    pub(crate) fn inside(mut self, name: &str) -> Self {
        let is_named = !self.field.is_empty() && !self.field.starts_with('[');
        self.field = [name, if is_named { "." } else { "" }, &self.field].concat();
        self
    }

    /// The same fault, as it is seen from the list that has it at `index`.
    pub(crate) fn at(self, index: usize) -> Self {
        self.inside(&format!("[{index}]"))
    }
}
