//! The results that a run with several VMs adds to the report.

use control::Sharing;
use serde::Serialize;

use super::audio::Audio;
use super::planned::Planned;
use super::trial::ThreadChoice;
use crate::report::Report;
use crate::samples::{Decode, SideInfo, Sides};
use crate::stats::Comparison;

#[derive(Debug, Serialize)]
pub struct MultiVm {
    /// One VM, with the host to itself.
    pub one_vm: Option<Baseline>,
    /// One VM with the slots and the clients of all. `None` if it could not start.
    pub batched: Option<Baseline>,
    /// The same for one native server.
    pub native_batched: Option<Baseline>,
    /// The slots of those two.
    pub batched_parallel: u16,
    /// Whether the VMs share passes.
    pub executor: Option<Sharing>,
    /// How much faster the fastest server decodes than the slowest.
    pub spread: Sides<Option<f64>>,
    /// The native servers' thread count: the faster of the cores divided by N, and what one server has alone.
    pub native: ThreadChoice,
    /// The host memory of one server. The VMs resume from a boot snapshot.
    pub one_server_bytes: Sides<Option<u64>>,
    /// The host memory that each further server adds.
    pub further_server_bytes: Sides<Option<u64>>,
    /// The GPU memory that each further server adds.
    pub further_gpu_bytes: Sides<Option<u64>>,
    /// What `plan --vms N` says, from an earlier run's calibration or else from this run's bandwidth.
    pub planned: Planned,
    /// The deadlines that a stand-in for an audio thread misses. It has ordinary priority, and in each period it
    /// reads the next part of a 64 MiB buffer.
    pub audio: Audio,
}

/// Another configuration that decoded in the same rounds.
#[derive(Debug, Serialize)]
pub struct Baseline {
    pub tok_s: f64,
    /// The total of the several VMs, over `tok_s`.
    pub share: f64,
    pub share_ci95: Option<[f64; 2]>,
}

impl MultiVm {
    pub(super) fn new(
        report: &Report,
        side_infos: &Sides<SideInfo>,
        planned: Planned,
        native: ThreadChoice,
        audio: Audio,
        batched_parallel: u16,
    ) -> Self {
        let (samples, vms) = (&report.samples, report.conditions.workload.vms);
        Self {
            one_vm: Baseline::new(&samples.one_vm, &samples.decode.vm),
            batched: Baseline::new(&samples.batched, &samples.decode.vm),
            native_batched: Baseline::new(&samples.native_batched, &samples.decode.vm),
            batched_parallel,
            executor: side_infos.vm.executor,
            further_gpu_bytes: side_infos.map(|side| side.further_gpu_bytes),
            spread: report.each_tok_s.map(|speeds| spread(speeds)),
            native,
            one_server_bytes: side_infos.map(|side| side.one_server_bytes),
            further_server_bytes: side_infos.map(|side| {
                let (all, one) = (side.host_memory_bytes?, side.one_server_bytes?);
                all.saturating_sub(one).checked_div(u64::from(vms - 1))
            }),
            planned,
            audio,
        }
    }
}

impl Baseline {
    /// A baseline's figures. `None` if it took no part.
    fn new(own: &[Decode], several: &[Decode]) -> Option<Self> {
        let speeds = |samples: &[Decode]| Vec::from_iter(samples.iter().map(|it| it.tok_s));
        let compared = Comparison::paired(&speeds(own), &speeds(several))?;
        Some(Self {
            tok_s: compared.native_tok_s?,
            share: compared.share?,
            share_ci95: compared.share_ci95,
        })
    }
}

fn spread(speeds: &[f64]) -> Option<f64> {
    let all = || speeds.iter().copied();
    Some(all().reduce(f64::max)? / all().reduce(f64::min)? - 1.0)
}
