//! The interface between a checked graph and the hardware that runs it.
//!
//! An executor lowers a graph once, to a [`Plan`]. Its caller then checks indices, takes turns and
//! meters, and hands it the plan a [`Piece`] at a time.

mod bands;
mod cpu;
mod engine;
mod threads;

use std::fmt::{self, Debug};
use std::rc::Rc;

use kernels::Isa;
use lower::{Piece, Plan};
use serde::{Deserialize, Serialize};

use self::cpu::Cpu;
pub use self::engine::Engine;
use crate::backend::Backend;
use crate::buffers::Buffers;
use crate::turn::Lane;
use crate::{Error, Ggml};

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

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Engine => "engine",
        }
    }

    /// The instruction set that our kernels use on this CPU. `None` if only the engine's run.
    pub fn isa(self) -> Option<Isa> {
        Isa::best().filter(|_| self == Self::Auto)
    }

    /// The engine's, on a CPU for which we have no kernels.
    pub fn resolved(self) -> Self {
        self.isa().map_or(Self::Engine, |_| Self::Auto)
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

pub trait Executor: Debug {
    /// The back end that holds its buffers, and says which ops it can run.
    fn backend(&self) -> &Rc<Backend>;

    /// The hardware for which it must have a turn.
    fn lane(&self) -> Lane;

    /// `graph` must have been checked against those of `buffers` that the back end knows.
    fn compile(
        &self,
        graph: &check::Graph,
        buffers: &Buffers,
    ) -> Result<Box<dyn Executable>, Error>;
}

/// A plan, bound to memory.
pub trait Executable: Debug {
    fn plan(&self) -> &Plan;

    /// A CPU computes on at most `threads`, and returns when it has finished. A GPU returns at once.
    ///
    /// # Safety
    /// `piece` must be of its plan, and the indices of its section have passed. The graph's buffers
    /// must be alive, and no reference into them may exist.
    unsafe fn run(&self, piece: &Piece, threads: u16) -> Result<(), Error>;
}

pub fn for_cpu(ggml: Ggml, threads: u16, kernels: Kernels) -> Rc<dyn Executor> {
    let engine = Engine::new(Backend::cpu(ggml, threads));
    match kernels.isa() {
        Some(isa) => Rc::new(Cpu::new(engine, isa, threads)),
        None => Rc::new(engine),
    }
}
