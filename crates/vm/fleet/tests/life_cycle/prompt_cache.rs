//! Which prompt a request finds in its slot, and what becomes of the others. Each word is one token.

use std::sync::Arc;

use home::{Config, Target};

use crate::fake::{GB, STATE};
use crate::{SIZE, World, admit, pass, request};

/// An agent's system prompt of 200 words, and then `rest`.
fn turn(agent: &str, rest: &str) -> String {
    format!("{} {rest}", [agent; 200].join(" "))
}

impl World {
    /// Computes `text`, and returns what the request has found in its slot.
    async fn compute(&self, target: &Target, tenant: &str, text: &str) -> String {
        let active = admit(&self.fleet, target, SIZE, request(tenant, text))
            .await
            .unwrap();
        let mut vms = self.driver.started().into_iter();
        let vm = vms.rfind(|vm| vm.target.id() == target.id()).unwrap();
        let found = vm.compute(active.slot().unwrap(), text);
        active.finish(text.split(' ').count().try_into().unwrap(), 0, 10);
        found
    }

    async fn hits(&self, target: &Target, agent: &str) -> bool {
        self.compute(target, "key", &turn(agent, "Why?"))
            .await
            .starts_with(agent)
    }

    fn files(&self) -> usize {
        let folders = files::children(&self.dir.path().join("prompts")).unwrap();
        folders
            .iter()
            .map(|it| files::children(it).unwrap().len())
            .sum()
    }

    fn cached(&self) -> usize {
        self.fleet.statuses()[0].cached_prompts
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_finds_its_own_prompt_and_never_anothers() {
    let world = World::new(Config::default());
    let (vm, secret) = (world.target("vm"), turn("secret", ""));
    assert_eq!(world.compute(&vm, "a", &secret).await, "");
    assert_eq!(world.compute(&vm, "b", &turn("secret", "guess")).await, "");
    assert_eq!(world.compute(&vm, "c", &secret).await, "");
    assert_eq!(world.compute(&vm, "a", &secret).await, secret);
    assert_eq!(
        world.compute(&vm, "b", &secret).await,
        turn("secret", "guess")
    );
}

#[tokio::test(start_paused = true)]
async fn the_least_recently_used_prompt_goes_first() {
    let world = World::new(Config::default());
    let mut vm = world.target("vm");
    vm.settings.prompt_cache = Some(3 * STATE);
    let mut found = String::new();
    for agent in "abcadeab".chars() {
        found.push(if world.hits(&vm, &agent.to_string()).await {
            '+'
        } else {
            '-'
        });
    }
    assert_eq!(found, "---+--+-");
    assert_eq!(world.cached(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_conversation_has_one_entry_which_is_its_latest_turn() {
    let world = World::new(Config::default());
    let (vm, mut text) = (world.target("vm"), turn("a", "Hi"));
    world.compute(&vm, "key", &text).await;
    for _ in 0..3 {
        world.hits(&vm, "b").await;
        let longer = format!("{text} and more");
        assert_eq!(world.compute(&vm, "key", &longer).await, text);
        text = longer;
    }
    assert_eq!(world.cached(), 2);

    // Another conversation after the same system prompt starts from this one, and does not replace it.
    let [one, other] = ["one", "other"].map(|word| turn("a", &turn(word, "")));
    assert_eq!(world.compute(&vm, "key", &one).await, text);
    assert_eq!(world.compute(&vm, "key", &other).await, one);
    assert_eq!(world.compute(&vm, "key", &one).await, one);
}

#[tokio::test(start_paused = true)]
async fn cached_prompts_give_way_before_a_vm_is_evicted() {
    let world = World::new(Config {
        memory_limit: Some(6 * GB + STATE),
        ..Config::default()
    });
    let [first, second] = ["first", "second"].map(|name| world.target(name));
    for agent in ["a", "b", "c", "d"] {
        world.hits(&first, agent).await;
    }
    assert_eq!((world.cached(), world.files()), (3, 0));
    world.ask(&second).await.unwrap();
    assert_eq!(world.ps(), "first running, second running");
    assert_eq!((world.cached(), world.files()), (3, 2));
    assert!(world.hits(&first, "a").await);
}

#[tokio::test(start_paused = true)]
async fn prompts_outlast_a_crash_and_a_suspension_but_not_a_stop() {
    let world = World::new(Config::default());
    let vm = world.target("vm");
    for agent in ["a", "b"] {
        world.hits(&vm, agent).await;
    }
    world.driver.last().crash();
    pass(20.0).await;
    assert!(!world.hits(&vm, "b").await && world.hits(&vm, "a").await);
    pass(400.0).await;
    assert_eq!((world.ps().as_str(), world.files()), ("vm suspended", 2));
    assert!(world.hits(&vm, "b").await);

    let fleet = Arc::clone(&world.fleet);
    assert!(vmm::blocking(move || fleet.stop("vm")).await.unwrap());
    assert!(world.files() == 0 && !world.hits(&vm, "a").await);
}

#[tokio::test(start_paused = true)]
async fn the_disk_keeps_the_latest_prompts_that_fit_its_budget() {
    let world = World::new(Config {
        snapshot_budget: 2 * STATE + STATE / 2,
        ..Config::default()
    });
    let vm = world.target("vm");
    for agent in ["a", "b", "c", "d"] {
        world.hits(&vm, agent).await;
    }
    pass(400.0).await;
    assert_eq!(world.files(), 2);
    assert!(world.hits(&vm, "c").await && !world.hits(&vm, "b").await);
}

#[tokio::test(start_paused = true)]
async fn an_embedding_in_a_chat_model_waits_for_all_slots_and_leaves_none_usable() {
    let world = World::new(Config::default());
    *world.driver.larger.lock().unwrap() = vec![(4096, 2, 3)];
    let (vm, own) = (world.target("vm"), turn("own", ""));
    world.compute(&vm, "a", &own).await;
    let busy = world.ask(&vm).await.unwrap();
    let waiting = world.admit_later(&vm, SIZE, None).await;
    pass(1.0).await;
    assert!(!waiting.is_finished());

    drop(busy);
    let active = waiting.await.unwrap().unwrap();
    (0..2).for_each(|slot| drop(world.driver.last().compute(slot, "secret")));
    drop(active);
    assert_eq!(world.compute(&vm, "c", "secret").await, "");
    assert_eq!(world.compute(&vm, "a", &own).await, own);
}

#[tokio::test(start_paused = true)]
async fn one_slot_more_is_not_worth_the_cached_prompts() {
    let world = World::new(Config::default());
    let vm = world.target("vm");
    world.hits(&vm, "a").await;
    for (slots, expected) in [(2, (true, Some(1))), (3, (false, Some(3)))] {
        pass(400.0).await;
        *world.driver.larger.lock().unwrap() = vec![(4096, slots, 3)];
        assert_eq!(
            (
                world.hits(&vm, "a").await,
                world.fleet.statuses()[0].parallel
            ),
            expected
        );
    }
}
