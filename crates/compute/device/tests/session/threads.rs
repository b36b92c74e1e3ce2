//! Where the device's threads may run.

use control::{DeviceConfig, Kernels};

use crate::guest::{Guest, PRODUCT, config};

#[test]
fn a_team_of_every_cpu_leaves_its_leader_free_to_move() {
    let cpus = platform::pinnable_cpus().unwrap();
    let config = DeviceConfig {
        threads: cpus.len().try_into().unwrap(),
        ..config(Kernels::Auto, Vec::new())
    };
    let mut guest = Guest::from_config(&config).unwrap();
    let graph = guest.product();
    assert_eq!(guest.compute(&graph).unwrap(), PRODUCT);
    assert_eq!(platform::pinnable_cpus().unwrap(), cpus);
}
