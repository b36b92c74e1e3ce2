//! The cgroups that this process is in, in either version, and their memory.

use std::fs;
use std::path::{Path, PathBuf};

use super::{HostMemory, field, mapped_files};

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

/// The folders of the unified cgroups that we are in, ours first.
pub(crate) fn cgroups(root: &Path) -> Vec<PathBuf> {
    CGROUP_VERSIONS[0].folders(root)
}

/// The memory of each cgroup that we are in and that has a limit.
pub(super) fn limited_cgroups(root: &Path) -> impl Iterator<Item = HostMemory> {
    CGROUP_VERSIONS.iter().flat_map(|version| {
        let folders = version.folders(root);
        folders.into_iter().filter_map(|dir| version.room(&dir))
    })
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
