//! The workload, and the samples that are taken of it.

use control::{Kernels, Sharing};
use serde::Serialize;
use vmm::Accel;

use crate::Error;
use crate::breakdown::Breakdown;
use crate::completion::Completion;
use crate::stats::median;

/// The least depth that is assumed, which is more than the shortest prompt takes.
const MIN_DEPTH: u32 = 16;
/// The most tokens that an agent's turn takes besides its system prompt: the template, the question and the answer.
const TURN_TOKENS: u64 = 96;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Workload {
    pub rounds: u32,
    /// The tokens that each client decodes in each round.
    pub tokens: u32,
    /// The length of the timed prompt. 0 skips that part.
    pub prompt_tokens: u32,
    /// Tokens in the context before decoding.
    pub depth: u32,
    /// The clients of each server.
    pub clients: u16,
    /// Servers on each side, all working at once.
    pub vms: u16,
    /// Clients that take turns, each with a system prompt of `prompt_tokens`. 0 skips that part.
    pub agents: u16,
    pub schema: bool,
    pub temperature: f64,
}

impl Workload {
    /// Fails unless the workload fits in `ctx` tokens, which so many `streams` share.
    pub(crate) fn check_fits(&self, ctx: u32, streams: u16) -> Result<(), Error> {
        let decode = u64::from(self.depth.max(MIN_DEPTH)) + u64::from(self.tokens);
        let turn = if self.agents > 0 { TURN_TOKENS } else { 0 };
        let needed = (decode * u64::from(streams)).max(u64::from(self.prompt_tokens) + turn) + 1;
        if needed > u64::from(ctx) {
            return Err(Error::Context { needed, ctx });
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Sides<T> {
    pub native: T,
    pub vm: T,
}

impl<T> Sides<T> {
    pub(crate) fn map<U>(&self, each: impl Fn(&T) -> U) -> Sides<U> {
        [&self.native, &self.vm].map(each).into()
    }
}

impl<T> Sides<Vec<T>> {
    pub(crate) fn values(&self, of: impl Fn(&T) -> f64) -> Sides<Vec<f64>> {
        self.map(|samples| samples.iter().map(&of).collect())
    }

    /// Each side's median, over the samples that have the figure.
    pub(crate) fn medians(&self, figure: impl Fn(&T) -> Option<f64>) -> Sides<Option<f64>> {
        self.map(|samples| median(samples.iter().filter_map(&figure)))
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &T> {
        self.native.iter().chain(&self.vm)
    }
}

impl<T> From<[T; 2]> for Sides<T> {
    fn from([native, vm]: [T; 2]) -> Self {
        Self { native, vm }
    }
}

/// All samples of a run. Sample `i` of each side is from round `i`.
#[derive(Debug, Serialize)]
pub struct Samples {
    pub decode: Sides<Vec<Decode>>,
    pub one_vm: Vec<Decode>,
    pub batched: Vec<Decode>,
    pub native_batched: Vec<Decode>,
    pub first_token: Sides<Vec<FirstToken>>,
    pub prompt: Sides<Vec<Prompt>>,
    /// The text of each server, taken once.
    pub greedy: Sides<Vec<String>>,
}

#[derive(Debug, Serialize)]
pub struct Decode {
    pub tok_s: f64,
    /// The speed of each server, from its own first token to its last.
    pub each_tok_s: Vec<f64>,
    /// The tokens of all clients, without each client's first.
    pub tokens: u64,
    pub seconds: f64,
    /// The tokens in each context beforehand.
    pub depth: u32,
    /// The fewest of them that were cached.
    pub cached_tokens: Option<u32>,
    pub gateway_ms_per_token: Option<f64>,
    pub bytes_per_token: Option<f64>,
    #[serde(rename = "guesses_kept")]
    pub acceptance_rate: Option<f64>,
    pub breakdown: Option<Breakdown>,
}

#[derive(Debug, Serialize)]
pub struct FirstToken {
    pub ms: f64,
    pub prompt_tokens: u32,
    pub cached_tokens: Option<u32>,
}

impl FirstToken {
    pub(crate) fn of(answer: &Completion) -> Self {
        Self {
            ms: answer.wait().as_secs_f64() * 1000.0,
            prompt_tokens: answer.usage.prompt_tokens,
            cached_tokens: answer.usage.cached_tokens,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Prompt {
    pub tok_s: f64,
    /// The tokens that each server computed.
    pub tokens: u32,
    pub seconds: f64,
}

/// The measurements and details from starting a local side.
#[derive(Debug, Default)]
pub struct SideInfo {
    pub cold_start_s: Option<f64>,
    /// The host memory of all the side's servers, and of one server if there are several.
    pub host_memory_bytes: Option<u64>,
    pub one_server_bytes: Option<u64>,
    /// What each server after the first adds to the GPU's memory, if there are several.
    pub further_gpu_bytes: Option<u64>,
    /// Whether the side's VMs share passes.
    pub executor: Option<Sharing>,
    pub guest_memory_bytes: Option<u64>,
    pub accel: Option<Accel>,
    pub kernels: Option<Kernels>,
    pub instructions: Option<String>,
    pub engine_commit: Option<String>,
    pub command: Option<String>,
    /// The thread count of a server that runs on the hardware.
    pub threads: Option<u16>,
}
