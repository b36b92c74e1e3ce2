use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error(transparent)]
    Api(#[from] api::Error),
    #[error(transparent)]
    Fleet(#[from] fleet::Error),
    #[error(transparent)]
    Vmm(#[from] vmm::Error),
    #[error(transparent)]
    Models(#[from] models::Error),
    #[error("the host is out of descriptors, threads or memory: {0}")]
    Resources(#[from] io::Error),
    #[error(
        "{servers} servers are up at once and need {:.1} GB of the GPU, which has {:.1} GB; use a smaller model or --ctx, fewer --vms, or --device cpu",
        *needed as f64 / 1e9, *total as f64 / 1e9
    )]
    GpuTooSmall {
        servers: u16,
        needed: u64,
        total: u64,
    },
    #[error("--url {0}; give the endpoint's base, such as http://localhost:11434/v1")]
    Url(&'static str),
    #[error("cannot talk to {url}: {cause}; check --url, and that the server is running")]
    Unreachable { url: String, cause: String },
    #[error("{url} answered with status {status}: {message}; {step}")]
    Status {
        url: String,
        status: u16,
        message: String,
        step: &'static str,
    },
    /// The cause is in the server's own words.
    #[error("the server failed while it answered: {0}")]
    Interrupted(String),
    #[error("the answer cannot be timed, as {0}")]
    Untimed(&'static str),
    #[error(
        "the workload needs a context of {needed} tokens, and there are {ctx}; raise --ctx, or lower --depth, --tokens or --prompt-tokens"
    )]
    Context { needed: u64, ctx: u32 },
    #[error(
        "llama-server wrote {written} of {wanted} tokens; raise --ctx, and drop any flag that ends answers early"
    )]
    EndedEarly { written: u32, wanted: u32 },
    #[error(
        "the server had {cached} tokens of a new prompt in its cache, so its speed cannot be told; skip that part with --prompt-tokens 0"
    )]
    Cached { cached: u32 },
    #[error("{} {fault}; save the output of `llama-bench -o json` or `-o jsonl`", path.display())]
    Results { path: PathBuf, fault: String },
    #[error(
        "the runs are not alike: {field} is {native} for native and {vm} for the VM; run both with the same build, model and flags"
    )]
    SettingsDiffer {
        field: String,
        native: String,
        vm: String,
    },
    #[error("the files have no test in common; run llama-bench with the same -p and -n for both")]
    NothingInCommon,
    #[error("{part} reached {:.2}% of native, under the {:.2}% of --min-share", share * 100.0, least * 100.0)]
    UnderShare {
        part: &'static str,
        share: f64,
        least: f64,
    },
}
