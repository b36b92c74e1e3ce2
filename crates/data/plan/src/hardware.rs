//! The hardware that a model runs on, and the source of each figure about it.

use serde::Serialize;

use crate::{DriverKind, GpuMemory, HostMemory};

/// The share of a CPU's measured bandwidth that Q4_K weights usually reach.
const CPU_EFFICIENCY: f64 = 0.6;
/// About the middle of the published results for Macs and discrete GPUs.
const EFFICIENCY: f64 = 0.65;
/// The share of an H100's bandwidth that our kernels reach with a 7B model.
const OWN_GPU_EFFICIENCY: f64 = 0.75;
/// The bandwidth of two channels of DDR5, for the layers that do not fit on a GPU.
const HOST_BANDWIDTH: f64 = 80e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// Given on the command line.
    Given,
    /// Measured on this host.
    Measured,
    /// Published by the hardware's maker or by other users.
    Published,
    Assumed,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figure {
    pub value: f64,
    pub source: Source,
}

impl Source {
    pub fn of(self, value: f64) -> Figure {
        Figure {
            value,
            source: self,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Processor {
    Cpu,
    /// A GPU with memory of its own.
    #[serde(rename = "card")]
    Gpu {
        memory_bytes: u64,
    },
    /// Anything else that computes from the host's memory, such as a Mac's GPU.
    Unified,
}

/// The most of a Mac's memory that its GPU should use.
#[derive(Clone, Copy, Debug)]
pub enum WorkingSet {
    /// The bytes that Metal has reported.
    Reported(u64),
    /// The usual share of the machine's memory.
    Usual,
}

#[derive(Clone, Debug, Serialize)]
pub struct Machine {
    pub name: Option<String>,
    pub processor: Processor,
    pub memory: Option<HostMemory>,
    /// Metal's working set, if Metal computes.
    #[serde(skip)]
    pub working_set: Option<WorkingSet>,
    /// The memory bandwidth, in bytes a second.
    pub bandwidth: Figure,
    /// The share of the bandwidth reached. A CPU's, unless given, is for Q4_K; other types differ.
    pub efficiency: Figure,
    /// The share of the bandwidth that a hypervisor takes.
    pub tax: Figure,
    /// The fixed cost of each token.
    pub fixed_ms: Figure,
    /// Whether the guest is emulated.
    #[serde(skip)]
    pub emulates_guest: bool,
    /// The model whose benchmark gave the measured figures.
    pub calibrated_with: Option<String>,
}

impl Machine {
    /// A machine of which only the bandwidth is known. It has no fixed cost.
    pub fn new(processor: Processor, bandwidth: Figure) -> Self {
        let is_cpu = processor == Processor::Cpu;
        Self {
            name: None,
            processor,
            memory: None,
            working_set: None,
            bandwidth,
            efficiency: Source::Assumed.of(if is_cpu { CPU_EFFICIENCY } else { EFFICIENCY }),
            tax: Source::Assumed.of(0.0),
            fixed_ms: Source::Assumed.of(0.0),
            emulates_guest: false,
            calibrated_with: None,
        }
    }

    /// Puts the figures of our GPU kernels in place of llama.cpp's. They hide the guest's time, by speculation.
    pub fn assume_own_gpu_kernels(&mut self) {
        self.efficiency = Source::Assumed.of(OWN_GPU_EFFICIENCY);
        self.fixed_ms = Source::Assumed.of(0.0);
    }

    /// Whether a GPU with memory of its own computes. Our GPU kernels run on no other.
    pub fn has_card(&self) -> bool {
        matches!(self.processor, Processor::Gpu { .. })
    }

    pub fn gpu(&self) -> Option<GpuMemory> {
        let (bytes, is_unified) = match (self.processor, self.working_set) {
            (Processor::Gpu { memory_bytes }, _) => (memory_bytes, false),
            (_, Some(WorkingSet::Reported(bytes))) => (bytes, true),
            (_, Some(WorkingSet::Usual)) => {
                let total = self.memory.map_or(u64::MAX, |it| it.total_bytes);
                return Some(GpuMemory::of_mac(total));
            }
            (_, None) => return None,
        };
        Some(GpuMemory { bytes, is_unified })
    }

    /// The bytes a second at which a host decodes the layers that do not fit on its GPU.
    pub(crate) fn cpu_layer_rate() -> f64 {
        HOST_BANDWIDTH * CPU_EFFICIENCY
    }
}

impl DriverKind {
    /// The time that a token usually spends outside the device, until that has been measured.
    pub fn usual_fixed_ms(self, is_emulated: bool) -> Figure {
        Source::Assumed.of(match self {
            Self::Native => 0.0,
            Self::Process => 0.5,
            Self::Qemu if is_emulated => 1.5,
            Self::Qemu | Self::Lume => 1.2,
        })
    }
}

/// A known machine, which `--hardware` can name.
#[derive(Clone, Copy, Debug)]
pub struct KnownMachine {
    pub name: &'static str,
    gb_per_s: u16,
    /// The GPU's own memory, in GiB. A Mac has 0.
    memory: u8,
    /// The efficiency that llama.cpp's users reached with Llama 2 7B at Q4_0, or else 0.
    percent: u8,
}

const fn row(name: &'static str, gb_per_s: u16, memory: u8, percent: u8) -> KnownMachine {
    KnownMachine {
        name,
        gb_per_s,
        memory,
        percent,
    }
}

impl KnownMachine {
    /// The known machines. Where a chip comes in two sizes, its plain name means the larger.
    #[rustfmt::skip]
    pub const ALL: [Self; 31] = [
        row("m1", 68, 0, 0), row("m1-pro", 200, 0, 0), row("m1-max", 400, 0, 0), row("m1-ultra", 800, 0, 0),
        row("m2", 100, 0, 84), row("m2-pro", 200, 0, 0), row("m2-max", 400, 0, 0), row("m2-ultra", 800, 0, 45),
        row("m3", 100, 0, 0), row("m3-pro", 150, 0, 0), row("m3-max-30", 300, 0, 0), row("m3-max", 400, 0, 0),
        row("m3-ultra", 819, 0, 0),
        row("m4", 120, 0, 0), row("m4-pro", 273, 0, 0), row("m4-max-32", 410, 0, 65), row("m4-max", 546, 0, 58),
        row("m5", 153, 0, 0), row("m5-pro", 307, 0, 83), row("m5-max-32", 460, 0, 0), row("m5-max", 614, 0, 75),
        row("m5-ultra", 1200, 0, 0),
        row("rtx-3090", 936, 24, 65), row("rtx-4090", 1008, 24, 71), row("rtx-5090", 1792, 32, 62),
        row("rtx-5090d", 1792, 32, 0), row("rtx-5090d-v2", 1344, 24, 0),
        row("a100-40gb", 1555, 40, 0), row("a100", 2039, 80, 36), row("h100", 3350, 80, 31), row("h200", 4800, 140, 0),
    ];

    /// Finds a machine by a name like `m4-max`, `Apple M4 Max 40-core`, `4090` or `A100 80GB SXM`.
    pub fn find(text: &str) -> Option<Self> {
        let plain = |text: &str| {
            let mut text = text.to_lowercase();
            text.retain(|letter| letter.is_ascii_alphanumeric());
            let noise = [
                "apple", "nvidia", "geforce", "rtx", "core", "gpu", "sxm", "80gb",
            ];
            let text = noise.iter().fold(text, |text, word| text.replace(word, ""));
            text.replace("max40", "max").replace("ultra76", "ultra")
        };
        let wanted = plain(text);
        Self::ALL.into_iter().find(|it| plain(it.name) == wanted)
    }

    pub fn machine(self) -> Machine {
        let processor = match u64::from(self.memory) << 30 {
            0 => Processor::Unified,
            memory_bytes => Processor::Gpu { memory_bytes },
        };
        let bandwidth = Source::Published.of(f64::from(self.gb_per_s) * 1e9);
        Machine {
            name: Some(self.name.into()),
            efficiency: self.efficiency(),
            working_set: (self.memory == 0).then_some(WorkingSet::Usual),
            ..Machine::new(processor, bandwidth)
        }
    }

    /// The published efficiency, or else that of the Mac or GPU that is nearest by bandwidth.
    fn efficiency(self) -> Figure {
        let is_peer = |it: &Self| it.percent > 0 && (it.memory == 0) == (self.memory == 0);
        let peers = [self].into_iter().chain(Self::ALL).filter(is_peer);
        let nearest = peers.min_by_key(|it| it.gb_per_s.abs_diff(self.gb_per_s));
        let source = if self.percent > 0 {
            Source::Published
        } else {
            Source::Assumed
        };
        source.of(nearest.map_or(EFFICIENCY, |it| f64::from(it.percent) / 100.0))
    }
}
