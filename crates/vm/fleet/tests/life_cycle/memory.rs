//! Eviction, draining, the limits on memory, and clones.

use fleet::{CloneOptions, Refusal};
use home::{Config, Target};
use plan::Capacity;

use crate::fake::GB;
use crate::{World, pass};

fn limited(gigabytes: u64) -> World {
    World::new(Config {
        memory_limit: Some(gigabytes * GB),
        ..Config::default()
    })
}

#[tokio::test(start_paused = true)]
async fn the_longest_unused_idle_vm_is_evicted_first() {
    let world = limited(9);
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| world.target(name));
    let _busy = world.ask(&a).await.unwrap();
    for target in [&b, &c, &b, &d] {
        world.ask(target).await.unwrap();
        pass(1.0).await;
    }
    assert_eq!(world.ps(), "a running, b running, c suspended, d running");
}

#[tokio::test(start_paused = true)]
async fn a_busy_victim_drains_and_its_new_requests_wait_their_turn() {
    let world = limited(3);
    let [a, b] = ["a", "b"].map(|name| world.target(name));
    let (active, queued) = (world.ask(&a).await.unwrap(), world.ask_later(&a).await);
    let for_b = world.ask_later(&b).await;
    pass(1.0).await;
    let late = world.ask_later(&a).await;
    pass(100.0).await;
    assert_eq!(world.driver.started().len(), 1);

    drop(active);
    let queued = queued.await.unwrap().unwrap();
    assert!(world.driver.last().is_alive() && !for_b.is_finished());
    drop(queued);
    let for_b = for_b.await.unwrap().unwrap();
    assert!(!late.is_finished());
    drop(for_b);
    assert!(late.await.unwrap().unwrap().vm().status().resumed);
    assert_eq!(world.ps(), "a running, b suspended");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_evicted_for_a_vm_that_would_not_fit_even_then() {
    let world = limited(5);
    let [a, mut b] = ["a", "b"].map(|name| world.target(name));
    let clone = world.fleet.add_clone(&a, CloneOptions::default());
    clone.ready().await.unwrap();
    world.ask(&a).await.unwrap();
    let refusal = world.ask(&b).await.unwrap_err();
    let figures = "b needs 3.00 GB of memory, other VMs hold 4.00 GB, and memory_limit";
    assert!(
        matches!(&refusal, Refusal::NoRoom(cause) if cause.starts_with(figures)),
        "{refusal}"
    );
    assert!(world.driver.started().iter().all(|vm| vm.is_alive()));
    b.settings.force = true;
    assert!(world.ask(&b).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn clones_share_their_weights_and_are_held_to_the_limit() {
    let world = limited(5);
    let a = world.target("a");
    assert_eq!(
        [2, 8].map(|wanted| world.fleet.clones_that_fit(&a, wanted).unwrap()),
        [2, 3]
    );
    let add = || world.fleet.add_clone(&a, CloneOptions::default());
    let [first, second, third, fourth] = [add(), add(), add(), add()];
    third.ready().await.unwrap();
    assert!(
        fourth
            .ready()
            .await
            .unwrap_err()
            .to_string()
            .contains("memory_limit")
    );

    let found = world.fleet.catalog.resolve_own(&second.id()).unwrap();
    assert_eq!(
        world.ask(&found).await.unwrap().vm().status().name,
        second.id()
    );
    drop((first, fourth));
    add().ready().await.unwrap();
    pass(1000.0).await;
    let alive = world.driver.started().into_iter().map(|vm| vm.is_alive());
    assert_eq!(Vec::from_iter(alive), [false, true, true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_start_past_nine_tenths_of_the_host_is_refused_with_the_figures() {
    let world = World::new(Config::default());
    let add = |name| {
        world
            .fleet
            .add_clone(&world.target(name), CloneOptions::default())
    };
    let [.., sixth, seventh] = &["a", "b", "c", "d", "e", "f", "g"].map(add);
    sixth.ready().await.unwrap();
    let refusal = seventh.ready().await.unwrap_err().to_string();
    let figures = "g needs 3.00 GB of memory, and 18.00 GB is in use; together they pass 18.00 GB";
    assert!(refusal.contains(figures), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn under_pressure_idle_vms_are_suspended_and_none_is_started() {
    let world = World::new(Config::default());
    let [a, b, c] = ["a", "b", "c"].map(|name| world.target(name));
    world.ask(&a).await.unwrap();
    let _busy = world.ask(&b).await.unwrap();
    let stalls = "some avg10=90.00 avg60=0.00 avg300=0.00 total=1\nfull avg10=90.00 avg60=0.00 avg300=0.00 total=1\n";
    std::fs::write(world.dir.path().join("pressure"), stalls).unwrap();
    pass(10.0).await;
    assert_eq!(world.ps(), "a suspended, b running");
    assert!(matches!(world.ask(&c).await, Err(Refusal::NoRoom(_))));
}

/// The context and the slots of the target's VM, once a request has started it.
async fn capacity(world: &World, target: &Target) -> (u32, u16) {
    let Capacity { ctx, parallel } = world.ask(target).await.unwrap().vm().capacity().unwrap();
    (ctx, parallel)
}

#[tokio::test(start_paused = true)]
async fn a_vm_takes_half_of_the_spare_memory_and_evicts_for_context_but_not_for_slots() {
    let world = limited(11);
    *world.driver.larger.lock().unwrap() = vec![(32768, 4, 8), (32768, 2, 6), (32768, 1, 5)];
    let [a, b, c] = ["a", "b", "c"].map(|name| world.target(name));
    assert_eq!(capacity(&world, &a).await, (32768, 2));
    assert_eq!(capacity(&world, &b).await, (32768, 1));
    assert_eq!(world.ps(), "a running, b running");
    assert_eq!(capacity(&world, &c).await, (32768, 2));
    assert_eq!(world.ps(), "a suspended, b running, c running");
}

#[tokio::test(start_paused = true)]
async fn the_vms_that_serve_is_given_leave_room_for_each_other() {
    let world = limited(7);
    *world.driver.larger.lock().unwrap() = vec![(32768, 1, 5)];
    world.autostart("a");
    world.autostart("b");
    world.fleet.start_given().await.unwrap();
    assert_eq!(world.ps(), "a running, b running");
}
