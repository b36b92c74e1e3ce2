//! Crashes, and the back-off after them.

use std::sync::atomic::Ordering;

use fleet::Refusal;
use home::{Config, Idle};
use tokio::time::Instant;

use crate::fake::BOOT;
use crate::{World, pass};

#[tokio::test(start_paused = true)]
async fn the_back_off_doubles_up_to_a_minute_and_a_long_one_refuses_requests() {
    let world = World::new(Config::default());
    let mut a = world.target("a");
    a.settings.idle = Some(Idle::Never);
    world.ask(&a).await.unwrap();
    world.driver.is_broken.store(true, Ordering::SeqCst);
    world.driver.last().crash();
    pass(270.0).await;

    let starts = Vec::from_iter(
        world
            .driver
            .started()
            .iter()
            .map(|vm| *vm.started_at.get().unwrap()),
    );
    let pauses = starts
        .windows(2)
        .map(|pair| (pair[1] - pair[0] - BOOT).as_secs());
    assert_eq!(Vec::from_iter(pauses), [1, 2, 4, 8, 16, 32, 60, 60]);
    let refusal = world.ask(&a).await.unwrap_err();
    assert!(
        matches!(refusal, Refusal::BackingOff { cause, .. } if cause.full == "the model is broken" && !cause.summary.contains("broken"))
    );
    assert_eq!(world.ps(), "a failed");
}

#[tokio::test(start_paused = true)]
async fn a_minute_of_service_starts_the_count_afresh() {
    let world = World::new(Config::default());
    world.ask(&world.target("a")).await.unwrap();
    let mut pauses = Vec::new();
    for served in [0.0, 0.0, 0.0, 61.0] {
        pass(served).await;
        world.driver.last().crash();
        let crashed = Instant::now();
        pass(20.0).await;
        pauses.push((*world.driver.last().started_at.get().unwrap() - crashed).as_secs());
    }
    assert_eq!(pauses, [1, 2, 4, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_queued_request_goes_on_to_the_next_vm_after_a_crash() {
    let world = World::new(Config::default());
    let a = world.target("a");
    let (active, queued) = (world.ask(&a).await.unwrap(), world.ask_later(&a).await);
    world.driver.last().crash();
    assert_eq!(
        active.vm().exit_reason().await.unwrap().full,
        "the guest crashed"
    );
    drop(active);
    assert!(queued.await.unwrap().is_ok());
    pass(100.0).await;
    assert_eq!(
        (world.ps().as_str(), world.driver.started().len()),
        ("a running", 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_never_came_up_is_tried_again_only_for_a_request() {
    let world = World::new(Config::default());
    let a = world.target("a");
    world.driver.is_broken.store(true, Ordering::SeqCst);
    assert_eq!(
        world.ask(&a).await.unwrap_err().to_string(),
        "the model is broken"
    );
    pass(100.0).await;
    assert_eq!(
        (world.ps().as_str(), world.driver.started().len()),
        ("a failed", 1)
    );
    world.driver.is_broken.store(false, Ordering::SeqCst);
    assert!(world.ask(&a).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn restarts_end_when_the_vm_is_stopped_or_no_one_has_asked_for_it() {
    for is_stopped in [true, false] {
        let world = World::new(Config::default());
        world.ask(&world.target("a")).await.unwrap();
        world.driver.is_broken.store(true, Ordering::SeqCst);
        world.driver.last().crash();
        pass(0.5).await;
        if is_stopped {
            assert!(world.fleet.stop("a").unwrap());
        }
        pass(1000.0).await;
        // The last restart is the one that begins within the five idle minutes.
        assert_eq!(world.driver.started().len(), if is_stopped { 1 } else { 9 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_boot_snapshot_that_ends_its_vm_costs_one_more_boot_and_no_request() {
    let world = World::new(Config::default());
    world.driver.has_fatal_saves.store(true, Ordering::SeqCst);
    let (a, start) = (world.target("a"), Instant::now());
    let alive = || Vec::from_iter(world.driver.started().iter().map(|vm| vm.is_alive()));
    world.ask(&a).await.unwrap();
    assert_eq!((alive(), start.elapsed()), (vec![false, true], 2 * BOOT));
    let warnings = world.fleet.statuses().remove(0).warnings;
    assert_eq!(warnings, ["the guest crashed; it boots without a snapshot"]);

    world.driver.last().crash();
    pass(30.0).await;
    assert_eq!(alive(), [false, false, true]);
}

#[tokio::test(start_paused = true)]
async fn a_stop_reaches_a_vm_in_its_second_boot() {
    let world = World::new(Config::default());
    world.driver.has_fatal_saves.store(true, Ordering::SeqCst);
    let request = world.ask_later(&world.target("a")).await;
    pass(1.5 * BOOT.as_secs_f64()).await;
    assert_eq!(world.driver.started().len(), 2);
    world.fleet.stop("a").unwrap();
    assert!(!world.driver.last().is_alive());
    assert!(request.await.unwrap().is_err());
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_crashes_once_it_is_resumed_boots_instead() {
    let world = World::new(Config::default());
    let a = world.target("a");
    world.ask(&a).await.unwrap();
    pass(3600.0).await;
    assert_eq!(world.ps(), "a suspended");

    world.driver.has_fatal_resumes.store(true, Ordering::SeqCst);
    let _request = world.ask(&a).await.unwrap();
    let status = world.fleet.statuses().remove(0);
    assert_eq!((world.driver.started().len(), status.resumed), (3, false));
    assert!(status.warnings[0].starts_with("it failed once it was resumed"));
}

#[tokio::test(start_paused = true)]
async fn a_vm_counts_as_restarting_only_while_it_needs_no_request_to_come_back() {
    let world = World::new(Config::default());
    let (a, is_broken) = (world.target("a"), &world.driver.is_broken);
    is_broken.store(true, Ordering::SeqCst);
    world.ask(&a).await.unwrap_err();
    assert!(!world.fleet.is_restarting("a"));

    is_broken.store(false, Ordering::SeqCst);
    world.ask(&a).await.unwrap();
    assert!(!world.fleet.is_restarting("a"));

    is_broken.store(true, Ordering::SeqCst);
    world.driver.last().crash();
    for _ in 0..100 {
        pass(0.3).await;
        assert!(world.fleet.is_restarting("a"));
    }
    // It has been idle for so long that it is left alone.
    pass(400.0).await;
    assert!(!world.fleet.is_restarting("a"));
}
