use super::sysctl;

/// The CPU's name, such as "Apple M2 Pro".
pub fn cpu_name() -> Option<String> {
    sysctl::text(c"machdep.cpu.brand_string")
}

/// Text that differs between two CPUs if their instruction sets do. Apple's chips of one name all
/// have the same instructions, but a release of macOS may turn more of them on.
pub fn cpu_flags() -> String {
    let words = [cpu_name(), sysctl::text(c"kern.osproductversion")];
    Vec::from_iter(words.into_iter().flatten()).join(" ")
}

/// The size of the largest cache of one core. Level 0 is the fastest kind of core.
pub fn cpu_cache() -> Option<u64> {
    let caches = [c"hw.perflevel0.l2cachesize", c"hw.l3cachesize"];
    caches.into_iter().filter_map(sysctl::number).max()
}

/// Always `None`: macOS lets no one choose a process's CPUs.
pub fn pinnable_cpus() -> Option<Vec<(usize, String)>> {
    None
}

pub fn pin_thread(_: usize, _: usize) {}

/// Whether the CPU can run a guest, and if not, why not.
pub fn can_virtualise() -> Result<(), &'static str> {
    match sysctl::number(c"kern.hv_support") {
        Some(1) => Ok(()),
        _ => Err("kern.hv_support is not 1: this is a VM without nesting"),
    }
}
