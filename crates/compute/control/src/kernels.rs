//! The `--kernels` setting.

use platform::InstructionSet;
use serde::{Deserialize, Serialize};

/// Whose kernels compute.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::Display,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase", const_into_str)]
#[serde(rename_all = "lowercase")]
pub enum Kernels {
    /// Ours where we have them, and the engine's for the rest.
    #[default]
    Auto,
    /// Only the engine's, so that results are native llama.cpp's, bit for bit.
    Engine,
}

impl Kernels {
    /// The default for stored VMs that name no kernels: the engine's, so their text stays the same.
    pub fn stored_default() -> Self {
        Self::Engine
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
