use std::mem::MaybeUninit;
use std::sync::LazyLock;

use super::sysctl;
use crate::Resident;

pub fn total_memory() -> Option<u64> {
    sysctl::number(c"hw.memsize")
}

/// The bytes available without compressing or swapping: free pages, and cache that is not in use.
/// The weights of a running model are active or wired, and so do not count.
pub fn available_memory() -> Option<u64> {
    let pages = page_counts()?;
    // Inactive pages may be programs' own too, and external pages are all file-backed pages.
    let idle_cache = pages.inactive_count.min(pages.external_page_count);
    let counts = [pages.free_count, pages.purgeable_count, idle_cache];
    Some(counts.map(u64::from).iter().sum::<u64>() * rustix::param::page_size() as u64)
}

/// Always `None`: macOS does not say which of a process's pages others map too.
pub fn proportional_memory(_pid: u32) -> Option<u64> {
    None
}

pub fn resident(pid: u32) -> Option<Resident> {
    let mut usage = MaybeUninit::<libc::rusage_info_v0>::zeroed();
    let (pid, out) = (pid.try_into().ok()?, usage.as_mut_ptr().cast());
    // SAFETY: the flavour names the structure that it fills, which is all integers.
    let usage = unsafe {
        (libc::proc_pid_rusage(pid, libc::RUSAGE_INFO_V0, out) == 0).then(|| usage.assume_init())
    }?;
    // Only the resident size has mapped files, and only the footprint has the GPU's buffers and
    // compressed pages. So their difference does not tell what files take.
    Some(Resident {
        all: usage.ri_resident_size.max(usage.ri_phys_footprint),
        files: None,
    })
}

fn page_counts() -> Option<libc::vm_statistics64> {
    // SAFETY: always sound. Each call takes a reference to the port, so there is only one.
    static HOST: LazyLock<libc::mach_port_t> =
        LazyLock::new(|| unsafe { mach2::mach_init::mach_host_self() });
    let mut counts = MaybeUninit::<libc::vm_statistics64>::zeroed();
    let (out, mut words) = (counts.as_mut_ptr().cast(), libc::HOST_VM_INFO64_COUNT);
    // SAFETY: `words` is the size of the structure, which is all integers.
    unsafe {
        let status = libc::host_statistics64(*HOST, libc::HOST_VM_INFO64, out, &raw mut words);
        (status == libc::KERN_SUCCESS).then(|| counts.assume_init())
    }
}
