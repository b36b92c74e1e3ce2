//! Starting, queueing, idling and stopping.

use fleet::{Refusal, RequestSize};
use home::Config;
use tokio::time::Instant;

use crate::fake::BOOT;
use crate::{SIZE, World, pass};

#[tokio::test(start_paused = true)]
async fn requests_share_one_start_and_are_let_in_in_order() {
    let (world, start) = (World::new(Config::default()), Instant::now());
    let a = world.target("a");
    let (first, second, third) = (
        world.ask_later(&a).await,
        world.ask_later(&a).await,
        world.ask_later(&a).await,
    );
    assert_eq!(world.ps(), "a starting");

    let first = first.await.unwrap().unwrap();
    assert_eq!((start.elapsed(), world.driver.started().len()), (BOOT, 1));
    pass(1.0).await;
    let status = first.vm().status();
    assert_eq!((status.active, status.queued), (1, 2));

    drop(first);
    pass(1.0).await;
    assert!(second.is_finished() && !third.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_at_once_and_a_cancelled_request_frees_its_place() {
    let world = World::new(Config {
        max_queue: 1,
        ..Config::default()
    });
    let a = world.target("a");
    let earlier = world.ask(&a).await.unwrap();
    pass(7.0).await;
    drop(earlier);

    let (_active, queued) = (world.ask(&a).await.unwrap(), world.ask_later(&a).await);
    let refusal = world.ask(&a).await.unwrap_err();
    assert!(
        matches!(refusal, Refusal::Full { waiting: 1, retry_after } if retry_after.as_secs() == 7)
    );
    queued.abort();
    assert!(queued.await.is_err());
    assert!(world.fleet.enqueue(&a).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_request_that_needs_no_slot_passes_the_queue_and_a_huge_one_is_refused() {
    let world = World::new(Config::default());
    let a = world.target("a");
    let (_active, _queued) = (world.ask(&a).await.unwrap(), world.ask_later(&a).await);
    let tokenize = RequestSize {
        computes: false,
        ..SIZE
    };
    assert!(world.fleet.admit(&a, tokenize, None).await.is_ok());
    let huge = RequestSize {
        text_bytes: 2 << 20,
        ..SIZE
    };
    assert!(matches!(
        world.fleet.admit(&a, huge, None).await,
        Err(Refusal::TooLarge(_))
    ));
}

#[tokio::test(start_paused = true)]
async fn an_idle_vm_is_suspended_and_the_next_request_resumes_it() {
    let world = World::new(Config::default());
    let a = world.target("a");
    let long = world.ask(&a).await.unwrap();
    pass(400.0).await;
    assert!(!long.vm().status().resumed);
    drop(long);
    pass(299.0).await;
    assert_eq!(world.ps(), "a running");
    pass(2.0).await;
    assert_eq!(world.ps(), "a suspended");
    assert!(!world.driver.last().is_alive());

    assert!(world.ask(&a).await.unwrap().vm().status().resumed);
    assert!(world.fleet.stop("a").unwrap());
    assert_eq!(world.ps(), "");
}

#[tokio::test(start_paused = true)]
async fn a_stop_fails_the_waiting_requests_and_nothing_starts_after_a_shutdown() {
    let world = World::new(Config::default());
    let a = world.target("a");
    let waiting = world.ask_later(&a).await;
    pass(1.0).await;
    assert!(world.fleet.stop("a").unwrap());
    assert_eq!(
        waiting.await.unwrap().unwrap_err().to_string(),
        "it was stopped"
    );
    assert!(!world.fleet.stop("a").unwrap());

    world.ask(&a).await.unwrap();
    world.fleet.shut_down();
    assert!(world.ask(&a).await.is_err());
    pass(100.0).await;
    let alive = world.driver.started().into_iter().map(|vm| vm.is_alive());
    assert_eq!(Vec::from_iter(alive), [false, false]);
}
