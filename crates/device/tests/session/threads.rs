//! Where the device's threads may run.

use device::{Config, Kernels, Session};

use crate::builder::MEMORY;
use crate::guest::{Guest, PRODUCT, SIZE, config};

#[test]
fn a_team_of_every_cpu_leaves_its_leader_free_to_move() {
    let cpus = platform::pinnable_cpus().unwrap();
    let config = Config {
        threads: cpus.len().try_into().unwrap(),
        ..config(Kernels::Auto, Vec::new())
    };
    let session = Session::new(&config, None).unwrap();
    let mut guest = Guest { session };
    assert_eq!(guest.allocate(SIZE), MEMORY);
    let graph = guest.product();
    assert_eq!(guest.compute(&graph).unwrap(), PRODUCT);
    assert_eq!(platform::pinnable_cpus().unwrap(), cpus);
}
