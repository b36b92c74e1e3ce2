//! Changes to a named VM while it serves.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fleet::{Error, Outcome, VmCommand};
use home::{Config, Record, Registry, Target};
use tokio::time::Instant;

use crate::fake::BOOT;
use crate::{SIZE, World, pass, request};

impl World {
    pub async fn with_vm(max_queue: u16) -> Self {
        let world = Self::new(Config {
            max_queue,
            ..Config::default()
        });
        let record = world.new_record("vm", world.target("model")).into();
        world
            .execute(VmCommand::Create {
                record,
                state: None,
            })
            .await
            .unwrap();
        world
    }

    pub fn record(&self) -> Record {
        Registry::new(self.fleet.home()).require("vm").unwrap()
    }

    /// The clock does not move by itself while a thread blocks, so this moves it.
    async fn execute(&self, command: VmCommand) -> Result<Outcome, Error> {
        let fleet = Arc::clone(&self.fleet);
        let command = tokio::task::spawn_blocking(move || fleet.execute("vm", command));
        while !command.is_finished() {
            tokio::time::advance(Duration::from_millis(50)).await;
            std::thread::sleep(Duration::from_micros(200));
        }
        command.await.unwrap()
    }

    pub async fn set_ctx(&self, ctx: u32) -> Result<Outcome, Error> {
        let mut record = Box::new(self.record());
        record.settings.ctx = Some(ctx);
        self.execute(VmCommand::Set {
            record,
            state: None,
        })
        .await
    }
}

#[tokio::test(start_paused = true)]
async fn a_set_under_load_fails_no_request_and_makes_none_wait_for_the_boot() {
    // Just enough for the three clients, and for the moment in which `set` looks whether the VM serves.
    let world = World::with_vm(3).await;
    world.ask(&world.record().into()).await.unwrap();
    let client = |_| {
        let fleet = Arc::clone(&world.fleet);
        tokio::spawn(async move {
            // Each client goes on until the new VM has answered it.
            for answered in 0.. {
                let (target, asked) = (
                    fleet.home().named_vm("vm").unwrap().unwrap(),
                    Instant::now(),
                );
                let active = crate::admit(&fleet, &target, SIZE, request("", ""))
                    .await
                    .unwrap();
                assert!(asked.elapsed() < BOOT / 2);
                pass(0.5).await;
                assert_eq!(active.vm().status().error, None);
                if active.vm().target.settings.ctx == Some(512) {
                    return answered;
                }
            }
            unreachable!()
        })
    };
    let clients = [0, 1, 2].map(client);
    assert!(world.set_ctx(512).await.unwrap().running);
    for client in clients {
        assert!(client.await.unwrap() >= 4);
    }
    pass(1.0).await;
    let alive = world.driver.started().into_iter().map(|vm| vm.is_alive());
    assert_eq!(
        (Vec::from_iter(alive), world.ps()),
        (vec![false, true], "vm running".into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_set_keeps_no_place_in_the_queue_and_has_stopped_an_idle_vm_when_it_ends() {
    let world = World::with_vm(0).await;
    let target = Target::from(world.record());
    world.ask(&target).await.unwrap();
    let meanwhile = async {
        while world.driver.started().len() < 2 {
            pass(0.1).await;
        }
        world.ask(&target).await.map(drop)
    };
    let (set, asked) = tokio::join!(world.set_ctx(512), meanwhile);
    assert!(set.is_ok() && asked.is_ok(), "{asked:?}");
    assert_eq!(world.ps(), "vm running");
}

#[tokio::test(start_paused = true)]
async fn a_set_that_does_not_start_changes_nothing() {
    let world = World::with_vm(64).await;
    let before = world.record();
    world.ask(&before.clone().into()).await.unwrap();
    world.driver.is_broken.store(true, Ordering::SeqCst);
    assert!(matches!(
        world.set_ctx(512).await,
        Err(Error::NotReplaced { .. })
    ));
    assert_eq!(
        (world.record(), world.ps()),
        (before.clone(), "vm running".into())
    );
    world.ask(&before.into()).await.unwrap();
    assert_eq!(world.driver.started().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_removed_vm_drains_and_leaves_no_snapshot() {
    let world = World::with_vm(64).await;
    let active = world.ask(&world.record().into()).await.unwrap();
    world
        .execute(VmCommand::Remove { tag: None })
        .await
        .unwrap();
    pass(100.0).await;
    assert!(world.driver.last().is_alive());
    drop(active);
    pass(1.0).await;
    assert_eq!(
        (world.driver.last().is_alive(), world.ps()),
        (false, String::new())
    );
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_waits_for_the_active_request() {
    let world = World::with_vm(64).await;
    let target = Target::from(world.record());
    let active = world.ask(&target).await.unwrap();
    let path = Registry::new(world.fleet.home())
        .snapshot("vm", "t")
        .unwrap();
    let load = async {
        // The snapshot's own place in the queue.
        while active.vm().status().queued == 0 {
            pass(0.1).await;
        }
        pass(30.0).await;
        assert!(!path.exists());
        drop(active);
    };
    let (outcome, ()) = tokio::join!(world.execute(VmCommand::Snapshot { tag: "t".into() }), load);
    assert!(outcome.unwrap().state && path.exists());
    assert!(world.ask(&target).await.is_ok());
}
