//! The `--kernels` setting, and the kernels that run under it.

use platform::InstructionSet;
use serde::{Deserialize, Serialize};

/// The instruction sets on which our kernels have been timed against the engine's, in `docs/reference/performance.md`.
const TIMED: [InstructionSet; 2] = [InstructionSet::Avx512Vnni, InstructionSet::Avx2];

/// The kernels that a user asks for.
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
pub enum KernelChoice {
    /// Ours, except on a CPU's instruction set where they have not been timed.
    #[default]
    Auto,
    /// Ours wherever we have them.
    Own,
    /// Only the engine's.
    Engine,
}

impl KernelChoice {
    /// The default for stored VMs that name no kernels: the engine's, so their text stays the same.
    pub fn stored_default() -> Self {
        Self::Engine
    }

    /// The kernels that this host's CPU runs.
    pub fn on_cpu(self) -> Kernels {
        self.cpu_obstacle()
            .map_or(self.on_gpu(), |_| Kernels::Engine)
    }

    /// The kernels that a GPU runs, if ours cover it and the model.
    pub fn on_gpu(self) -> Kernels {
        match self {
            Self::Auto | Self::Own => Kernels::Auto,
            Self::Engine => Kernels::Engine,
        }
    }

    /// Why this host's CPU runs the engine's kernels, though they were not asked for. It completes the word "as".
    pub fn cpu_obstacle(self) -> Option<String> {
        self.obstacle_on(InstructionSet::best())
    }

    fn obstacle_on(self, best: Option<InstructionSet>) -> Option<String> {
        match (self, best) {
            (Self::Engine, _) => None,
            (_, None) => Some("we have no kernels for this CPU".into()),
            (Self::Auto, Some(set)) if !TIMED.contains(&set) => Some(format!(
                "our kernels have not been timed on {}; `nearmetal doctor --self-test` times them, and --kernels own chooses them",
                set.name()
            )),
            _ => None,
        }
    }
}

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
    /// The default for snapshots that name no kernels, which were saved with the engine's.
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

#[cfg(test)]
mod tests {
    use InstructionSet::{Avx2, Avx512, Avx512Vnni, Neon};
    use KernelChoice::{Auto, Engine, Own};

    use super::*;

    #[test]
    fn ours_are_the_default_only_where_they_have_been_timed() {
        for set in [Avx512Vnni, Avx2] {
            assert_eq!(Auto.obstacle_on(Some(set)), None);
        }
        for set in [Avx512, Neon] {
            let reason = Auto.obstacle_on(Some(set)).unwrap();
            assert!(reason.contains(&format!("not been timed on {};", set.name())));
            assert_eq!(Own.obstacle_on(Some(set)), None);
        }
        assert!(Own.obstacle_on(None).unwrap().contains("no kernels"));
        assert_eq!(Engine.obstacle_on(None), None);
    }

    #[test]
    fn each_choice_gives_its_kernels_on_this_cpu() {
        let (ours, engines) = (Kernels::Auto, Kernels::Engine);
        let default = match InstructionSet::best().expect("the tests need our kernels") {
            Avx512Vnni | Avx2 => ours,
            Avx512 | Neon => engines,
        };
        let choices = [Auto, Own, Engine];
        assert_eq!(choices.map(KernelChoice::on_cpu), [default, ours, engines]);
        assert_eq!(choices.map(KernelChoice::on_gpu), [ours, ours, engines]);
    }
}
