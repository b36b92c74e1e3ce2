//! The instruction sets that a Linux guest can have.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, cross};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arch {
    #[serde(rename = "x86-64")]
    X86_64,
    #[serde(rename = "arm64")]
    Arm64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Arm64];

    /// The one that a hypervisor here can run.
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::X86_64
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86-64",
            Self::Arm64 => "arm64",
        }
    }

    /// Fails, before anything slow is done, if this program cannot make such a guest's image.
    pub fn check(self) -> Result<(), Error> {
        match self {
            // Its image is made of the host's own engine and libraries.
            Self::X86_64 if cfg!(all(target_os = "linux", target_arch = "x86_64")) => Ok(()),
            Self::X86_64 => Err(Error::ForeignGuest),
            Self::Arm64 => cross::programs::check(),
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
