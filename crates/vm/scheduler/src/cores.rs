//! The cores that VMs may use, when some are kept for the host's own work.

use home::Settings;

#[derive(Clone, Debug)]
pub struct Cores {
    pub reserved: u16,
    /// How many threads may compute at once.
    pub count: u16,
    /// The usable CPUs, by the system's numbers. Empty if nothing is reserved, or the system pins no process.
    pub cpus: Vec<usize>,
}

impl Cores {
    /// Reserves the last cores, with all their hardware threads. One core is always left.
    pub fn without(reserved: u16) -> Self {
        let count = Settings::default()
            .threads()
            .saturating_sub(reserved)
            .max(1);
        let ours = (reserved > 0).then(platform::pinnable_cpus).flatten();
        let cpus = unreserved(&ours.unwrap_or_default(), reserved.into());
        Self {
            reserved,
            count,
            cpus,
        }
    }

    /// Whether there is no hardware thread to spare while all the cores compute.
    pub fn no_spare_cpu(&self) -> bool {
        let usable = Some(self.cpus.len()).filter(|&count| count > 0);
        usable.unwrap_or_else(num_cpus::get) <= self.count.into()
    }
}

/// The CPUs of the unreserved cores. Each of `cpus` comes with a name for its core.
fn unreserved(cpus: &[(usize, String)], reserved: usize) -> Vec<usize> {
    let mut cores = Vec::new();
    for (_, core) in cpus {
        if !cores.contains(&core) {
            cores.push(core);
        }
    }
    cores.truncate(cores.len().saturating_sub(reserved).max(1));
    let kept = cpus.iter().filter(|(_, core)| cores.contains(&core));
    kept.map(|&(cpu, _)| cpu).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_core_is_reserved_with_its_siblings_and_one_is_always_left() {
        let cpus: Vec<_> = (0..6).map(|cpu| (cpu, (cpu % 3).to_string())).collect();
        assert_eq!(super::unreserved(&cpus, 1), [0, 1, 3, 4]);
        assert_eq!(super::unreserved(&cpus, 9), [0, 3]);
    }
}
