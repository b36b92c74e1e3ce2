//! The report that is computed from the samples. These types are the JSON that `bench` prints.

use bandwidth::Probe;
use control::Kernels;
use home::DriverKind;
use serde::Serialize;
use synthetic::Identity;
use vmm::Accel;

use crate::agents::Agents;
use crate::breakdown::Breakdown;
use crate::rounds::missed_cache;
use crate::samples::{Decode, FirstToken, Samples, SideInfo, Sides};
use crate::several::MultiVm;
use crate::stats::{Comparison, median};
use crate::{Error, Workload, system};

/// The speeds: the whole report of `bench compare`, and the first part of the report of `bench`.
#[derive(Debug, Serialize)]
pub struct Speeds {
    /// The speed from the first token to the last, as the total of all clients and VMs. `bench` measures it with
    /// the server's default sampler, a fixed seed and no early end.
    pub decode: Option<Comparison>,
    /// The speed from the request to the first token, with the cache off.
    pub prompt: Option<Comparison>,
    pub warnings: Vec<String>,
}

impl Speeds {
    /// The speeds, with a warning for each noisy part. `remedy` says how to get more samples.
    pub(crate) fn new(
        decode: Option<Comparison>,
        prompt: Option<Comparison>,
        remedy: &str,
    ) -> Self {
        let mut speeds = Self {
            decode,
            prompt,
            warnings: Vec::new(),
        };
        let noise = |(part, _)| {
            format!(
                "noise swamps the {part} share, which is not known to within 5 points; quiet the machine, or {remedy}"
            )
        };
        let noisy = speeds.parts().filter(|(_, speed)| speed.is_noisy());
        speeds.warnings = noisy.map(noise).collect();
        speeds
    }

    /// The speeds of sides that were sampled in turn.
    pub(crate) fn paired(samples: &Samples, remedy: &str) -> Self {
        let paired = |speeds: Sides<Vec<f64>>| Comparison::paired(&speeds.native, &speeds.vm);
        Self::new(
            paired(samples.decode.values(|sample| sample.tok_s)),
            paired(samples.prompt.values(|sample| sample.tok_s)),
            remedy,
        )
    }

    pub fn parts(&self) -> impl Iterator<Item = (&'static str, &Comparison)> {
        [("decode", &self.decode), ("prompt", &self.prompt)]
            .into_iter()
            .filter_map(|(part, speed)| Some((part, speed.as_ref()?)))
    }

    /// Fails if a share is under `least`.
    pub fn require(&self, least: f64) -> Result<(), Error> {
        self.parts()
            .try_for_each(|(part, speed)| match speed.share {
                Some(share) if share < least => Err(Error::UnderShare { part, share, least }),
                _ => Ok(()),
            })
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub speeds: Speeds,
    /// The median decode speed of each server.
    pub each_tok_s: Sides<Vec<f64>>,
    /// The results of `--vms N`. `None` with one VM.
    pub several: Option<MultiVm>,
    /// The results of `--agents N`.
    pub agents: Option<Agents>,
    /// Whether all servers wrote the same text at temperature 0, which is to be expected only with `--kernels
    /// engine`.
    pub greedy_equal: Option<bool>,
    /// The time to the first token of a cached prompt. A sample is left out if the server computed over 8 tokens
    /// again.
    pub first_token_ms: Sides<Option<f64>>,
    /// The time until one server is ready, never from a snapshot. An untimed start comes first, so no build,
    /// repacking or disk read counts.
    pub cold_start_s: Sides<Option<f64>>,
    /// The proportional set size of all of a side's processes after a short answer, with the other side stopped.
    pub host_memory_bytes: Sides<Option<u64>>,
    pub guest_memory_bytes: Option<u64>,
    /// Where a step of decoding goes, as medians over the rounds. One step yields a token for each client.
    pub breakdown: Option<Breakdown>,
    /// The share of speculative graphs that were accepted.
    #[serde(rename = "guesses_kept")]
    pub acceptance_rate: Option<f64>,
    /// The CPU time of the gateway's threads. It delays a token only by taking a core.
    pub gateway_ms_per_token: Sides<Option<f64>>,
    pub bandwidth: Bandwidth,
    /// The hardware, the software and the settings. `threads`, `ctx` and `parallel` are the VM's.
    pub conditions: Conditions,
    /// The raw samples. Sample `i` of each side is from round `i`.
    pub samples: Samples,
}

#[derive(Debug, Serialize)]
pub struct Bandwidth {
    #[serde(flatten)]
    pub probe: Probe,
    /// The bytes read for each token, as the device counted them. Native runs the same graphs, so it
    /// reads the same.
    pub bytes_per_token: Option<f64>,
    /// Decode speed times `bytes_per_token`, over the bandwidth. A model that partly fits in the CPU's caches can
    /// exceed 1.
    pub native_used: Option<f64>,
    /// The same for the VM.
    pub vm_used: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct GpuSummary {
    pub name: String,
    pub memory_bytes: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Conditions {
    pub nearmetal: &'static str,
    pub engine_commit: Option<String>,
    pub model: Option<String>,
    pub synthetic: Option<Identity>,
    pub model_sha256: Option<String>,
    pub model_bytes: Option<u64>,
    pub quantization: Option<String>,
    pub url: Option<String>,
    pub url_model: Option<String>,
    #[serde(rename = "card")]
    pub gpu: Option<GpuSummary>,
    pub cpu: Option<String>,
    pub cores: usize,
    pub memory_bytes: Option<u64>,
    pub kernel: String,
    pub driver: Option<DriverKind>,
    pub accel: Option<Accel>,
    pub kernels: Option<Kernels>,
    pub instructions: Option<String>,
    pub qemu: Option<String>,
    pub threads: Option<u16>,
    pub ctx: Option<u32>,
    pub parallel: Option<u16>,
    pub prompt_cache: Option<u64>,
    pub bandwidth_limit: Option<u64>,
    pub flags: Vec<String>,
    /// The command line of the native side's servers.
    pub native_command: Option<String>,
    /// The thread count of each, as they report it.
    pub native_threads: Option<u16>,
    pub workload: Workload,
}

impl Conditions {
    pub(crate) fn of_host(workload: Workload) -> Self {
        Self {
            nearmetal: env!("CARGO_PKG_VERSION"),
            cpu: platform::cpu_name(),
            cores: num_cpus::get(),
            memory_bytes: platform::total_memory(),
            kernel: system::kernel(),
            workload,
            ..Self::default()
        }
    }
}

impl Report {
    pub(crate) fn new(
        samples: Samples,
        side_infos: &Sides<SideInfo>,
        probe: Probe,
        mut conditions: Conditions,
    ) -> Self {
        conditions.engine_commit = side_infos.native.engine_commit.clone();
        conditions.native_command = side_infos.native.command.clone();
        conditions.native_threads = side_infos.native.threads;
        conditions.threads = side_infos.vm.threads.or(conditions.threads);
        conditions.accel = side_infos.vm.accel;
        conditions.kernels = side_infos.vm.kernels;
        conditions.instructions = side_infos.vm.instructions.clone();
        let mut speeds = Speeds::paired(&samples, "raise --rounds");
        speeds
            .warnings
            .extend(workload_warnings(&samples, &conditions.workload));

        let decode = &samples.decode;
        let steps: Vec<_> = decode.vm.iter().filter_map(|it| it.breakdown).collect();
        let bytes_per_token = decode.medians(|sample| sample.bytes_per_token).vm;
        let tok_s = decode.medians(|sample| Some(sample.tok_s));
        let used = tok_s.map(|&tok_s| Some(tok_s? * bytes_per_token? / probe.bytes_per_s));
        let if_cached = |sample: &FirstToken| (!was_computed(sample)).then_some(sample.ms);
        let greedy = &samples.greedy;
        Self {
            speeds,
            each_tok_s: decode.map(|samples| {
                let of = |server| median(samples.iter().map(|sample| sample.each_tok_s[server]));
                (0..conditions.workload.vms.into()).filter_map(of).collect()
            }),
            several: None,
            agents: None,
            greedy_equal: (greedy.vm.first()).map(|text| greedy.all().all(|other| other == text)),
            first_token_ms: samples.first_token.medians(if_cached),
            cold_start_s: side_infos.map(|side| side.cold_start_s),
            host_memory_bytes: side_infos.map(|side| side.host_memory_bytes),
            guest_memory_bytes: side_infos.vm.guest_memory_bytes,
            acceptance_rate: decode.medians(|sample| sample.acceptance_rate).vm,
            breakdown: Breakdown::median(&steps),
            gateway_ms_per_token: decode.medians(|sample| sample.gateway_ms_per_token),
            bandwidth: Bandwidth {
                probe,
                bytes_per_token,
                native_used: used.native,
                vm_used: used.vm,
            },
            conditions,
            samples,
        }
    }
}

fn was_computed(sample: &FirstToken) -> bool {
    missed_cache(sample.prompt_tokens, sample.cached_tokens)
}

/// Warnings of the ways in which the servers did other work than they were asked for.
fn workload_warnings(samples: &Samples, workload: &Workload) -> impl Iterator<Item = String> {
    let (decode, first_token, prompt) = (&samples.decode, &samples.first_token, &samples.prompt);
    let streams = u64::from(workload.clients) * u64::from(workload.vms);
    let wanted = u64::from(workload.tokens.saturating_sub(1)) * streams;
    let recomputed = |sample: &Decode| missed_cache(sample.depth, sample.cached_tokens);
    let odd_prompt = prompt
        .all()
        .find(|sample| sample.tokens != workload.prompt_tokens);
    let odd_depth = decode
        .all()
        .find(|sample| workload.depth > 0 && sample.depth != workload.depth);
    [
        odd_prompt.map(|sample| {
            format!("the server computed {} tokens of a prompt, not {}; speeds use its count", sample.tokens, workload.prompt_tokens)
        }),
        odd_depth.map(|sample| format!("the depth was {} tokens, not {}", sample.depth, workload.depth)),
        decode.all().any(|sample| sample.tokens < wanted).then(|| {
            "the endpoint ended some answers early; speeds use its counts".into()
        }),
        (workload.clients > 1 && workload.depth > 0 && decode.all().any(recomputed)).then(|| {
            "the context did not stay cached, so decoding shared its time with prompts".into()
        }),
        first_token.all().any(was_computed).then(|| {
            "a repeated prompt was not cached; such samples are left out of the first token's time".into()
        }),
        first_token.all().any(|sample| sample.cached_tokens.is_none()).then(|| {
            "the endpoint does not say what it had cached, so that is taken on trust".into()
        }),
    ]
    .into_iter()
    .flatten()
}
