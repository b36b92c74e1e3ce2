//! How much memory the host has left.
//!
//! Linux counts a mapped file as cache that it could drop. But a running model reads all of its
//! weights for each token, so here such pages count as used.
//!
//! macOS counts as available all that it could compress, which includes running VMs. So there the
//! VMs set a floor under the memory in use.

mod cgroup;

use std::fs;
use std::path::Path;

use serde::Serialize;

pub(crate) use cgroup::cgroups;
use cgroup::limited_cgroups;

/// The share of its memory above which a host starts to drop pages that are in use.
const MAX_PERCENT: u64 = 90;
/// About what macOS keeps wired for itself.
const MACOS_BYTES: u64 = 2 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct HostMemory {
    pub total_bytes: u64,
    pub used_bytes: u64,
    /// Whether the figures are a cgroup's, because the cgroup has less free memory than the host.
    pub is_cgroup: bool,
}

impl HostMemory {
    /// The memory of an idle machine.
    pub fn empty(total_bytes: u64) -> Self {
        Self {
            total_bytes,
            used_bytes: 0,
            is_cgroup: false,
        }
    }

    /// The memory available to this process, if the system reports it.
    pub fn here() -> Option<Self> {
        if cfg!(target_os = "linux") {
            return Self::under(Path::new("/"));
        }
        let (total, available) = (platform::total_memory()?, platform::available_memory()?);
        Some(Self::of_mac(total, available))
    }

    /// The bytes that this process can allocate now, within its cgroups' limits.
    pub fn available() -> Option<u64> {
        Self::here().map(|it| it.total_bytes.saturating_sub(it.used_bytes))
    }

    fn of_mac(total_bytes: u64, available: u64) -> Self {
        Self {
            used_bytes: total_bytes.saturating_sub(available),
            ..Self::empty(total_bytes)
        }
    }

    /// This memory, counting VMs that have `resident` bytes. Linux has counted them already.
    #[must_use]
    pub fn with_vms(self, resident: u64) -> Self {
        match cfg!(target_os = "macos") {
            true => self.with_vms_on_mac(resident),
            false => self,
        }
    }

    /// A floor and not a sum, as `used_bytes` already has whatever Metal has wired.
    fn with_vms_on_mac(self, resident: u64) -> Self {
        Self {
            used_bytes: self.used_bytes.max(resident.saturating_add(MACOS_BYTES)),
            ..self
        }
    }

    /// The host's or our cgroups' memory, whichever has least free. `root` holds `proc` and `sys`.
    pub fn under(root: &Path) -> Option<Self> {
        (host(root).into_iter().chain(limited_cgroups(root))).min_by_key(|room| room.free())
    }

    /// The lowest limit among our cgroups, however much is in use. `root` holds `proc` and `sys`.
    pub fn cgroup_limit(root: &Path) -> Option<u64> {
        limited_cgroups(root).map(|room| room.total_bytes).min()
    }

    /// The most bytes that may be in use.
    pub fn limit(self) -> u64 {
        self.total_bytes / 100 * MAX_PERCENT
    }

    pub fn free(self) -> u64 {
        self.limit().saturating_sub(self.used_bytes)
    }
}

fn host(root: &Path) -> Option<HostMemory> {
    let text = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let bytes = |name| field(&text, name).map(|kib| kib.saturating_mul(1024));
    let total_bytes = bytes("MemTotal:")?;
    let mapped = mapped_files(bytes("Mapped:"), bytes("Shmem:"));
    Some(HostMemory {
        total_bytes,
        used_bytes: total_bytes.saturating_sub(bytes("MemAvailable:")?.saturating_sub(mapped)),
        is_cgroup: false,
    })
}

/// The bytes of mapped files. The kernel's count includes shared memory, which is never free.
fn mapped_files(mapped: Option<u64>, shared: Option<u64>) -> u64 {
    mapped.unwrap_or(0).saturating_sub(shared.unwrap_or(0))
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use models::Preview;
    use models::gguf::{Header, TensorInfo, TensorType, Value};

    use super::*;
    use crate::{
        Capacity, DriverKind, Forecast, Load, Machine, Memory, ModelProfile, Processor, Setup,
        Source,
    };

    const GIB: u64 = 1 << 30;

    /// A host of 64 GiB with 60 available, and these files.
    fn room(files: &[(&str, String)]) -> HostMemory {
        let root = tempfile::tempdir().unwrap();
        let host = ("proc/meminfo", meminfo(0));
        for (name, text) in [host].iter().chain(files) {
            files::write_atomic(root.path().join(name), text).unwrap();
        }
        HostMemory::under(root.path()).unwrap()
    }

    fn meminfo(mapped_gib: u64) -> String {
        let [total, available, mapped, shared] = [64, 60, mapped_gib + 1, 1].map(|gib| gib << 20);
        format!(
            "MemTotal: {total} kB\nMemAvailable:  {available} kB\nMapped: {mapped} kB\nShmem: {shared} kB\n"
        )
    }

    fn fits(room: HostMemory, gib: u64) -> bool {
        let machine = Machine {
            memory: Some(room),
            ..Machine::new(Processor::Cpu, Source::Given.of(1e9))
        };
        let (model, setup) = (
            ModelProfile::of_size(gib * GIB),
            Setup::new(DriverKind::Qemu, 4096),
        );
        let plan = Forecast::new(&model, &setup, &machine, Load { vms: 1, depth: 0 });
        plan.fits.unwrap()
    }

    #[test]
    fn a_cgroups_idle_cache_counts_as_free_and_its_limit_holds() {
        let gib = |count: u64| format!("{}\n", count * GIB);
        let nested = room(&[
            ("proc/self/cgroup", "0::/slice/app\n".into()),
            ("sys/fs/cgroup/slice/app/memory.max", "max\n".into()),
            ("sys/fs/cgroup/slice/app/memory.current", gib(1)),
            ("sys/fs/cgroup/slice/memory.max", gib(8)),
            ("sys/fs/cgroup/slice/memory.current", gib(7)),
            (
                "sys/fs/cgroup/slice/memory.stat",
                format!("anon 1\ninactive_file {}", gib(6)),
            ),
        ]);
        let in_an_old_container = room(&[
            (
                "proc/self/cgroup",
                "5:cpu,cpuacct:/\n4:memory:/docker/1\n".into(),
            ),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", gib(8)),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", gib(7)),
            (
                "sys/fs/cgroup/memory/memory.stat",
                format!("inactive_file 0\ntotal_inactive_file {}", gib(6)),
            ),
        ]);
        for room in [nested, in_an_old_container] {
            assert_eq!((room.total_bytes, room.used_bytes), (8 * GIB, GIB));
            assert!(room.is_cgroup && fits(room, 4) && !fits(room, 9));
        }
        assert!(fits(room(&[]), 9));
    }

    #[test]
    fn the_lowest_limit_need_not_be_that_of_the_fullest_cgroup() {
        let root = tempfile::tempdir().unwrap();
        let with = |path: &str, text: &str| {
            files::write_atomic(root.path().join(path), text).unwrap();
            HostMemory::cgroup_limit(root.path())
        };
        with("sys/fs/cgroup/pod/memory.current", "7900");
        with("sys/fs/cgroup/pod/app/memory.current", "100");
        with("sys/fs/cgroup/pod/app/memory.max", "max");
        assert_eq!(with("proc/self/cgroup", "0::/pod/app\n"), None);
        assert_eq!(with("sys/fs/cgroup/pod/memory.max", "8000"), Some(8000));
        assert_eq!(with("sys/fs/cgroup/pod/app/memory.max", "2000"), Some(2000));
    }

    #[test]
    fn mapped_weights_count_as_used() {
        assert_eq!(room(&[]).used_bytes, 4 * GIB);
        assert_eq!(room(&[("proc/meminfo", meminfo(40))]).used_bytes, 44 * GIB);
    }

    /// The memory of the smallest VM of the default model, SmolLM2 1.7B at Q4_K_M.
    fn default_model_bytes() -> u64 {
        const TOKENS: usize = 49_152;
        let (width, hidden) = (2048, 8192);
        let numbers = [
            ("block_count", 24),
            ("embedding_length", width),
            ("attention.head_count", 32),
            ("attention.head_count_kv", 32),
        ];
        let numbers = numbers.map(|(key, value)| (format!("llama.{key}"), Value::U64(value)));
        let lists = ["tokens", "merges"].map(|key| {
            (
                format!("tokenizer.ggml.{key}"),
                vec![String::new(); TOKENS].into(),
            )
        });
        let kind = ("general.architecture".into(), "llama".into());
        let matrix = |name: String, columns, rows| TensorInfo {
            name: name + ".weight",
            dims: vec![columns, rows],
            ggml_type: TensorType::F16.id,
            offset: 0,
            bytes: 2 * columns * rows,
        };
        let mut tensors = vec![matrix("token_embd".into(), width, TOKENS as u64)];
        for block in 0..24 {
            let name = |part| format!("blk.{block}.{part}");
            let attention = ["attn_q", "attn_k", "attn_v", "attn_output"];
            tensors.extend(attention.map(|part| matrix(name(part), width, width)));
            tensors.extend(["ffn_gate", "ffn_up"].map(|part| matrix(name(part), width, hidden)));
            tensors.push(matrix(name("ffn_down"), hidden, width));
        }
        let profile = ModelProfile::of_preview(&Preview {
            name: String::new(),
            bytes: tensors.iter().map(|it| it.bytes).sum(),
            header: Header {
                metadata: numbers.into_iter().chain(lists).chain([kind]).collect(),
                tensors,
                data_offset: 0,
            },
            projector_bytes: 0,
            quantize_to: Some("Q4_K_M"),
            download_bytes: 0,
            disk_bytes: 0,
        });
        let setup = Setup::new(DriverKind::Qemu, Capacity::LEAST.ctx);
        Memory::new(&profile, &setup, 1, Some(crate::GpuMemory::of_mac(8 * GIB))).host_bytes
    }

    /// A Mac whose `kern.memorystatus_level` is `percent`, and whose VMs have `resident` bytes.
    fn mac(gib: u64, percent: u64, resident: u64) -> HostMemory {
        HostMemory::of_mac(gib * GIB, gib * GIB / 100 * percent).with_vms_on_mac(resident)
    }

    #[test]
    fn the_default_model_fits_a_busy_mac() {
        let needed = default_model_bytes();
        assert!((2 * GIB..3 * GIB).contains(&needed), "{needed}");
        // Users' Macs of 8 GB have shown 44% and 53% while gigabytes were swapped out.
        for (gib, percent) in [(8, 53), (8, 44), (16, 50), (16, 30)] {
            let free = mac(gib, percent, 0).free();
            assert!(needed <= free, "{needed} of {free}, at {percent}% of {gib}");
        }
        assert!(needed > mac(8, 25, 0).free());
    }

    #[test]
    fn a_macs_vms_count_once_whether_or_not_they_are_wired() {
        assert_eq!(mac(16, 75, 10 * GIB).used_bytes, 12 * GIB);
        assert_eq!(mac(16, 20, 10 * GIB), mac(16, 20, 0));
    }
}
