//! How much memory the host has left.
//!
//! Linux counts a mapped file as cache that it could drop. But a running model reads all of its
//! weights for each token, so here such pages count as used.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

/// The share of its memory above which a host starts to drop pages that are in use.
const MAX_PERCENT: u64 = 90;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct HostMemory {
    pub total_bytes: u64,
    pub used_bytes: u64,
    /// Whether the figures are a cgroup's, because the cgroup has less free memory than the host.
    pub is_cgroup: bool,
}

/// The file and field names of one version of cgroups.
struct CgroupVersion {
    /// The controller's name in `/proc/self/cgroup`, and its folder under `/sys/fs/cgroup`.
    controller: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The page cache's fields in `memory.stat`, for the cgroup and its descendants.
    cache: [&'static str; 2],
    mapped: &'static str,
    shared: &'static str,
}

const CGROUP_VERSIONS: [CgroupVersion; 2] = [
    CgroupVersion {
        controller: "",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cache: ["inactive_file", "active_file"],
        mapped: "file_mapped",
        shared: "shmem",
    },
    CgroupVersion {
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cache: ["total_inactive_file", "total_active_file"],
        mapped: "total_mapped_file",
        shared: "total_shmem",
    },
];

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
        // A Mac has no cgroups, and does not call pages that are in use available.
        let total_bytes = platform::total_memory()?;
        Some(Self {
            used_bytes: total_bytes.saturating_sub(platform::available_memory()?),
            ..Self::empty(total_bytes)
        })
    }

    /// The host's or our cgroups' memory, whichever has least free. `root` holds `proc` and `sys`.
    pub fn under(root: &Path) -> Option<Self> {
        let groups = CGROUP_VERSIONS.iter().flat_map(|version| {
            let folders = version.folders(root);
            folders.into_iter().filter_map(|dir| version.room(&dir))
        });
        (host(root).into_iter().chain(groups)).min_by_key(|room| room.free())
    }

    /// The most bytes that may be in use.
    pub fn limit(self) -> u64 {
        self.total_bytes / 100 * MAX_PERCENT
    }

    pub fn free(self) -> u64 {
        self.limit().saturating_sub(self.used_bytes)
    }
}

/// The folders of the unified cgroups that we are in, ours first.
pub(crate) fn cgroups(root: &Path) -> Vec<PathBuf> {
    CGROUP_VERSIONS[0].folders(root)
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

impl CgroupVersion {
    /// Our cgroup's folder and its ancestors. In a container only the root may exist, and is ours.
    fn folders(&self, root: &Path) -> Vec<PathBuf> {
        let text = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let ours = text.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let is_it = controllers.split(',').any(|name| name == self.controller);
            is_it.then(|| Path::new(path.trim_start_matches('/')))
        });
        let mount = root.join("sys/fs/cgroup").join(self.controller);
        let paths = ours.into_iter().flat_map(Path::ancestors);
        paths.map(|path| mount.join(path)).collect()
    }

    fn room(&self, dir: &Path) -> Option<HostMemory> {
        let read = |name| fs::read_to_string(dir.join(name)).unwrap_or_default();
        let number = |name| read(name).trim().parse::<u64>().ok();
        let total_bytes = self.limits.iter().copied().filter_map(number).min()?;
        let stat = read("memory.stat");
        let cache: u64 = self
            .cache
            .iter()
            .filter_map(|name| field(&stat, name))
            .sum();
        let mapped = mapped_files(field(&stat, self.mapped), field(&stat, self.shared));
        Some(HostMemory {
            total_bytes,
            used_bytes: number(self.usage)?.saturating_sub(cache.saturating_sub(mapped)),
            is_cgroup: true,
        })
    }
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DriverKind, Forecast, Load, Machine, ModelProfile, Processor, Setup, Source};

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
    fn mapped_weights_count_as_used() {
        assert_eq!(room(&[]).used_bytes, 4 * GIB);
        assert_eq!(room(&[("proc/meminfo", meminfo(40))]).used_bytes, 44 * GIB);
    }
}
