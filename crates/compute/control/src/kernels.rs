//! The `--kernels` setting.

use std::fmt;

use platform::InstructionSet;
use serde::{Deserialize, Serialize};

/// Whose kernels compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kernels {
    /// Ours where we have them, and the engine's for the rest.
    #[default]
    Auto,
    /// Only the engine's, so that results are native llama.cpp's, bit for bit.
    Engine,
}

impl Kernels {
    pub const ALL: [Self; 2] = [Self::Auto, Self::Engine];

    /// The default for stored VMs that name no kernels: the engine's, so their text stays the same.
    pub fn stored_default() -> Self {
        Self::Engine
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Engine => "engine",
        }
    }

    /// The instruction set that our kernels use on this CPU. `None` if only the engine's run.
    pub fn instruction_set(self) -> Option<InstructionSet> {
        InstructionSet::best().filter(|_| self == Self::Auto)
    }

    /// The kernels that really run: the engine's, on a CPU for which we have none.
    pub fn resolved(self) -> Self {
        self.instruction_set().map_or(Self::Engine, |_| Self::Auto)
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
