//! The settings that a user may choose for a VM.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use control::{KernelChoice, Kernels, Sharing};
use engine::Arch;
use models::gguf::Header;
use plan::{Capacity, DriverKind, HostMemory, Setup};
use platform::Cpu;
use serde::{Deserialize, Serialize};

/// The hardware that is asked for.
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
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase", const_into_str)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    /// A GPU if one can be used, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda,
    Metal,
}

/// How long a VM may go without a request before it is suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Idle {
    Never,
    #[serde(untagged)]
    After(HumanDuration),
}

/// A length of time that is stored as people write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct HumanDuration(pub Duration);

impl From<HumanDuration> for String {
    fn from(span: HumanDuration) -> Self {
        humantime::format_duration(span.0).to_string()
    }
}

impl TryFrom<String> for HumanDuration {
    type Error = humantime::DurationError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        humantime::parse_duration(&text).map(Self)
    }
}

/// A VM's settings. A setting that is `None` follows from the model and the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub driver: DriverKind,
    pub device: DeviceKind,
    #[serde(default = "KernelChoice::stored_default")]
    pub kernels: KernelChoice,
    pub executor: Sharing,
    /// A prebuilt engine, in place of the pinned one.
    pub engine: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
    /// A Linux guest's instruction set.
    pub arch: Option<Arch>,
    /// The image that a macOS guest is cloned from.
    pub image: Option<String>,
    /// Tokens of context for each request.
    pub ctx: Option<u32>,
    pub parallel: Option<u16>,
    /// The most that is chosen for either of those two, where it is not given.
    #[serde(default = "Capacity::stored_default")]
    pub most_capacity: Capacity,
    /// The bytes of prompts that are kept outside the slots.
    pub prompt_cache: Option<u64>,
    pub threads: Option<u16>,
    pub guest_memory: Option<u64>,
    pub device_memory: Option<u64>,
    pub graph_timeout: Option<HumanDuration>,
    /// The VM's weight in fair queueing for the hardware.
    pub shares: Option<u16>,
    /// The most that the VM's device may read, in bytes a second.
    pub bandwidth_limit: Option<u64>,
    pub idle: Option<Idle>,
    /// Whether to start the VM even if the plan says that it does not fit.
    pub force: bool,
    /// Extra flags for llama-server.
    pub flags: Vec<String>,
    /// Whether this is a benchmark's baseline: llama-server with no flag that the user has not given, and
    /// with its own choice of slots and its own prompt cache. Those keep no two clients apart.
    #[serde(skip)]
    pub is_plain: bool,
}

/// The prompt cache's size in llama-server.
const DEFAULT_PROMPT_CACHE: u64 = 8 << 30;

/// A batch of 512 tokens of a large model takes minutes on a small CPU.
const DEFAULT_GRAPH_TIMEOUT: Duration = Duration::from_secs(600);

impl Settings {
    /// The settings as the planner takes them. Without a header, they are for a generic model.
    pub fn setup(&self, header: Option<&Header>, capacity: Capacity) -> Setup {
        let Capacity { ctx, parallel } = capacity;
        let mut setup = Setup::new(self.driver, ctx);
        // By default, llama-server's slots share the cells of one context.
        setup.parallel = if self.is_plain && self.parallel.is_none() {
            1
        } else {
            parallel
        };
        setup.threads = self.threads();
        setup.batch = header.map_or(setup.batch, |header| header.batch(ctx));
        setup.repacks = self.repacks();
        setup.has_own_kernels = self.cpu_kernels() == Kernels::Auto;
        setup.has_own_gpu_kernels = self.kernels.on_gpu() == Kernels::Auto;
        let may_share = self.executor == Sharing::Shared;
        setup.may_share = [may_share && self.bandwidth_limit.is_none(), may_share];
        setup.device_quota = self.device_memory;
        setup.with_flags(&self.flags)
    }

    pub fn arch(&self) -> Arch {
        self.arch.unwrap_or(Arch::HOST)
    }

    /// The size of the prompt cache. It needs our device, which copies the prompts.
    pub fn prompt_cache(&self) -> u64 {
        let default = || DEFAULT_PROMPT_CACHE.min(host_memory() / 4);
        match self.driver.has_device() {
            true => self.prompt_cache.unwrap_or_else(default),
            false => 0,
        }
    }

    /// The kernels that compute on the host's CPU.
    pub fn cpu_kernels(&self) -> Kernels {
        match self.driver.has_device() {
            true => self.kernels.on_cpu(),
            false => Kernels::Engine,
        }
    }

    pub fn shares(&self) -> u16 {
        self.shares.unwrap_or(1)
    }

    /// The thread count. The default is one for each performance core: a second thread on a core only
    /// slows ggml down, and threads that work in step go at the pace of the slowest.
    pub fn threads(&self) -> u16 {
        self.threads.unwrap_or_else(|| {
            let fast = platform::performance_cores().and_then(|it| it.try_into().ok());
            host_cores().min(fast.unwrap_or(u16::MAX))
        })
    }

    /// The most of the host's memory that the device allocates. With a GPU, the setting is for the GPU.
    pub fn host_quota(&self, has_gpu: bool) -> u64 {
        let set = self.device_memory.filter(|_| !has_gpu);
        set.unwrap_or(host_memory() / 2)
    }

    pub fn graph_timeout(&self) -> Duration {
        self.graph_timeout
            .map_or(DEFAULT_GRAPH_TIMEOUT, |span| span.0)
    }

    /// Whether weights are repacked. The switch is llama-server's, and our device honours it too.
    pub fn repacks(&self) -> bool {
        let turns_off = |flag: &String| flag == "-nr" || flag == "--no-repack";
        !self.flags.iter().any(turns_off)
    }
}

/// The physical cores that we may use, of every kind. A cgroup's quota is rounded down, as threads
/// that work in step all wait for one that is throttled.
pub fn host_cores() -> u16 {
    let quota = std::thread::available_parallelism().map_or(1, usize::from);
    let distinct = |cpus: Vec<Cpu>| BTreeSet::from_iter(cpus.into_iter().map(|it| it.core)).len();
    let physical = platform::pinnable_cpus().map_or_else(num_cpus::get_physical, distinct);
    quota.min(physical).try_into().unwrap_or(u16::MAX)
}

/// The memory that defaults are parts of: the host's, or our cgroup's limit if that is less.
pub fn host_memory() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(|| {
        let total = platform::total_memory().expect("every kernel knows its memory");
        HostMemory::cgroup_limit("/".as_ref()).map_or(total, |limit| limit.min(total))
    });
    *BYTES
}
