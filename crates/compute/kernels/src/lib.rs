//! The CPU kernels that run a plan's fused steps.
//!
//! A token's result is a function of its own sequence alone. Each sum of floats has one order,
//! whatever the threads, the batch and the instruction set. Sums over the KV cache, whose cells may
//! lie in any order, are of integers.
//!
//! A kernel reaches memory only through the views of a [`Kernel`], and checks each index that it
//! finds in data.

/// Repeats `body` for each value, so that shifts and offsets are constants.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),+] $body:block) => {$({
        let $name: usize = $value;
        $body
    })+};
}

mod attention;
mod formats;
mod inputs;
mod math;
mod memory;
mod pipeline;
mod project;
mod rows;
mod simd;
mod team;

use std::ops::Range;
use std::sync::Mutex;

use lower::Kernel;

pub use formats::Format;
pub use memory::{Binding, Bindings};
pub use simd::Isa;
pub use team::Threads;

use crate::team::{Leader, Team};

/// An out-of-range index in a tensor's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("tensor {tensor} holds the index {value}, which is not under {limit}")]
pub struct BadIndex {
    pub tensor: usize,
    pub value: i64,
    pub limit: usize,
}

/// Whether there is a kernel for the types of this step.
pub fn supports(kernel: &Kernel) -> bool {
    match kernel {
        Kernel::Projection(step) => project::supports(step),
        Kernel::Rows(_) => true,
        Kernel::Attention(step) => attention::supports(step),
    }
}

/// Runs kernels, and keeps their working memory between runs.
#[derive(Debug)]
pub struct Runner {
    isa: Isa,
    scratch: Vec<Mutex<Scratch>>,
    inputs: project::SharedInputs,
}

#[derive(Debug, Default)]
struct Scratch {
    pipeline: pipeline::Scratch,
    project: project::Scratch,
    attention: attention::Scratch,
}

impl Runner {
    /// A runner that uses at most `threads` of the threads that it is lent.
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self {
            isa,
            scratch: (0..threads.max(1)).map(|_| Mutex::default()).collect(),
            inputs: project::SharedInputs::default(),
        }
    }

    /// Runs `kernels` in order. With a `chunk`, an attention computes only those queries.
    ///
    /// # Safety
    /// `memory` must be that of the kernels' graph and still be mapped, and nothing else may read
    /// or write its writable buffers meanwhile.
    ///
    /// # Panics
    /// If a kernel is not [supported](supports). A panic here aborts the process.
    pub unsafe fn run<'a>(
        &mut self,
        kernels: impl Iterator<Item = &'a Kernel> + Send,
        chunk: Option<Range<u64>>,
        memory: &Bindings,
        threads: &dyn Threads,
    ) -> Result<(), BadIndex> {
        let (isa, inputs) = (self.isa, &mut self.inputs);
        Team::lead(threads, &self.scratch, move |leader| {
            let mut context = Context {
                isa,
                memory,
                leader,
            };
            kernels.into_iter().try_for_each(|kernel| match kernel {
                Kernel::Projection(step) => project::run(&mut context, step, inputs),
                Kernel::Rows(step) => rows::run(&mut context, step),
                Kernel::Attention(step) => attention::run(&mut context, step, chunk.clone()),
            })
        })
    }
}

/// A kernel's context. It exists only inside [`Runner::run`], whose safety conditions hold.
struct Context<'a> {
    isa: Isa,
    memory: &'a Bindings,
    leader: Leader<'a, Scratch>,
}
