//! Starting, queueing, idling and stopping.

use fleet::{Refusal, RequestSize};
use home::Config;
use prompts::Tenant;
use tokio::time::Instant;

use crate::fake::BOOT;
use crate::{SIZE, World, admit, pass, request};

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
    assert!(world.fleet.enqueue(&a, Tenant("another".into())).is_ok());
    queued.abort();
    assert!(queued.await.is_err());
    assert!(world.fleet.enqueue(&a, Tenant("".into())).is_ok());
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
    assert!(admit(&world.fleet, &a, tokenize, None).await.is_ok());
    let huge = RequestSize {
        text_bytes: 2 << 20,
        ..SIZE
    };
    assert!(matches!(
        admit(&world.fleet, &a, huge, None).await,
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

#[tokio::test(start_paused = true)]
async fn tenants_take_turns_however_many_requests_one_has() {
    let world = World::new(Config::default());
    let a = world.target("a");
    let mut active = admit(&world.fleet, &a, SIZE, request("loud", ""))
        .await
        .unwrap();
    let (mut waiting, mut order) = (Vec::new(), Vec::new());
    for tenant in ["loud", "loud", "loud", "quiet", "other", "quiet"] {
        waiting.push((
            tenant,
            world.admit_later(&a, SIZE, request(tenant, "")).await,
        ));
    }
    while !waiting.is_empty() {
        drop(active);
        pass(1.0).await;
        let (tenant, admitted) =
            waiting.remove(waiting.iter().position(|it| it.1.is_finished()).unwrap());
        active = admitted.await.unwrap().unwrap();
        order.push(tenant);
    }
    assert_eq!(order, ["quiet", "other", "loud", "quiet", "loud", "loud"]);
}

#[tokio::test(start_paused = true)]
async fn a_large_request_that_waits_for_memory_holds_up_no_small_one() {
    let world = World::new(Config::default());
    *world.driver.larger.lock().unwrap() = vec![(4096, 2, 3)];
    let (a, large) = (
        world.target("a"),
        RequestSize {
            text_bytes: 1 << 20,
            ..SIZE
        },
    );
    let first = admit(&world.fleet, &a, large, request("large", ""))
        .await
        .unwrap();
    let second = world.admit_later(&a, large, request("other", "")).await;
    let small = world.admit_later(&a, SIZE, request("small", "")).await;
    pass(1.0).await;
    assert!(small.is_finished() && !second.is_finished());
    drop(first);
    assert!(second.await.unwrap().is_ok());
}
