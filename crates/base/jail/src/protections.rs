//! What this machine can enforce, in words for the user.

use serde::Serialize;

use crate::os;

/// One mechanism that the jail uses where it can.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Protection {
    pub name: &'static str,
    pub active: bool,
    /// What the protection gives, or why it is off.
    pub detail: String,
}

/// The protections that this kernel offers.
#[derive(Clone, Copy, Debug)]
pub struct Protections(os::Support);

impl Protections {
    /// Queries the kernel. This changes nothing about the calling process.
    pub fn probe() -> Self {
        Self(os::Support::probe())
    }

    /// Every protection, active or not.
    pub fn report(&self) -> Vec<Protection> {
        self.0.report()
    }

    /// A warning for each gap in the jail, with its cause and its remedy. An inactive protection
    /// that an active one duplicates leaves no gap.
    pub fn missing(&self) -> Vec<String> {
        self.0.missing()
    }
}
