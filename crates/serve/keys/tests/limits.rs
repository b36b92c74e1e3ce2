//! A key's limits, across restarts and changes.

use std::pin::{Pin, pin};
use std::sync::mpsc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use keys::{Anonymous, Caller, KeyStore, Keyring, Name, Permissions};
use ledger::{Ledger, Location, Outcome, Record};
use tempfile::{TempDir, tempdir};

/// A home with the key `n8n`, and a gateway's keyring for it.
struct World {
    home: TempDir,
    store: KeyStore,
    keyring: Keyring,
    secret: String,
}

impl World {
    fn new(rate: &str, tokens: &str) -> Self {
        let home = tempdir().unwrap();
        let store = KeyStore::new(home.path());
        Self {
            secret: store.add(name(), limits(rate, tokens)).unwrap(),
            keyring: Keyring::open(home.path()).unwrap(),
            home,
            store,
        }
    }

    fn restart(&mut self) {
        self.keyring = Keyring::open(self.home.path()).unwrap();
    }

    fn set(&self, rate: &str, tokens: &str) {
        let edit = |grant: &mut _| *grant = limits(rate, tokens);
        self.store.set(&name(), edit).unwrap();
    }

    fn caller(&self, secret: &str) -> Caller {
        let caller = self.keyring.identify(Some(secret), Anonymous::Never);
        caller.unwrap()
    }

    /// Begins a request. The error is the flag of the limit that it has reached.
    async fn admit(&self) -> Result<(), &'static str> {
        let admitted = self.keyring.admit(&self.caller(&self.secret)).await;
        admitted.map_err(|limited| limited.flag)
    }

    /// Ends a request, as a gateway does.
    fn end(&self, output_tokens: u64, outcome: Outcome) {
        let caller = self.caller(&self.secret);
        self.keyring.spend(&caller, output_tokens);
        let ledger = Ledger::open(&Location::sqlite(self.home.path())).unwrap();
        ledger.record(Record {
            client: caller.name().into(),
            output_tokens,
            outcome,
            ..Record::new(SystemTime::now())
        });
        ledger.close();
    }

    /// Asserts that exactly this many tokens count against the key.
    async fn assert_spent(&self, tokens: u64) {
        self.set("", &format!("{tokens}/day"));
        assert_eq!(self.admit().await, Err("--tokens"));
        self.set("", &format!("{}/day", tokens + 1));
        assert_eq!(self.admit().await, Ok(()));
    }
}

fn name() -> Name {
    "n8n".parse().unwrap()
}

fn limits(rate: &str, tokens: &str) -> Permissions {
    Permissions {
        rate: rate.parse().ok(),
        tokens: tokens.parse().ok(),
        ..Permissions::default()
    }
}

fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[tokio::test]
async fn rotating_a_secret_keeps_the_usage() {
    let world = World::new("2/hour", "");
    assert_eq!([world.admit().await, world.admit().await], [Ok(()); 2]);
    let rotated = world.caller(&world.store.rotate(&name()).unwrap());
    let limited = world.keyring.admit(&rotated).await.unwrap_err();
    assert!(limited.to_string().contains("--rate limit of 2/hour"));
    assert!(limited.retry_after > Duration::from_secs(3500));
    assert_eq!(world.keyring.admit(&Caller::Owner).await, Ok(()));
}

#[tokio::test]
async fn a_restart_keeps_what_was_spent_and_forgets_what_was_refused() {
    let mut world = World::new("3/hour", "100/day");
    world.end(60, Outcome::Cancelled);
    world.end(0, Outcome::Refused);
    world.restart();
    assert_eq!([world.admit().await, world.admit().await], [Ok(()); 2]);
    assert_eq!(world.admit().await, Err("--rate"));
    world.end(40, Outcome::Ok);
    assert_eq!(world.admit().await, Err("--tokens"));
}

#[tokio::test]
async fn an_earlier_holder_of_the_name_does_not_count() {
    let mut world = World::new("", "");
    world.end(1000, Outcome::Ok);
    let earlier = world.caller(&world.secret);
    world.store.remove(&name()).unwrap();
    // A key's creation is stored to the millisecond.
    std::thread::sleep(Duration::from_millis(2));
    world.secret = world.store.add(name(), limits("", "")).unwrap();
    world.end(7, Outcome::Ok);
    world.keyring.spend(&earlier, 1000);
    world.assert_spent(7).await;
    world.restart();
    world.assert_spent(7).await;
}

#[tokio::test]
async fn a_new_limit_counts_what_was_spent_before_it_and_what_is_in_progress() {
    let mut world = World::new("", "");
    world.end(100, Outcome::Ok);
    world.restart();
    assert_eq!([world.admit().await, world.admit().await], [Ok(()); 2]);
    world.end(20, Outcome::Ok);
    world.set("4/hour", "");
    assert_eq!(world.admit().await, Ok(()));
    assert_eq!(world.admit().await, Err("--rate"));
    world.assert_spent(120).await;
}

#[test]
fn only_a_keys_own_requests_wait_for_the_ledger() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let mut world = World::new("", "");
        world.end(100, Outcome::Ok);
        let other = "other".parse().unwrap();
        let other = world.store.add(other, limits("9/day", "")).unwrap();
        world.restart();
        let admit_other = || async { world.keyring.admit(&world.caller(&other)).await };
        assert_eq!(admit_other().await, Ok(()));

        // The ledger cannot be read while the runtime's one other thread is busy.
        let (release, held) = mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || held.recv());
        world.set("3/day", "1M/day");
        let mut leaves = Box::pin(world.admit());
        let mut waiting = [(); 3].map(|()| Box::pin(world.admit()));
        assert!(poll_once(leaves.as_mut()).is_pending());
        for request in &mut waiting {
            assert!(poll_once(request.as_mut()).is_pending());
        }
        drop(leaves);
        assert_eq!(poll_once(pin!(admit_other())), Poll::Ready(Ok(())));
        // One ends meanwhile and is written, and one ends and is not written yet.
        world.end(20, Outcome::Ok);
        world.keyring.spend(&world.caller(&world.secret), 3);

        drop(release);
        for (request, expected) in waiting.into_iter().zip([Ok(()), Ok(()), Err("--rate")]) {
            assert_eq!(request.await, expected);
        }
        world.assert_spent(123).await;
    });
}

#[tokio::test]
async fn an_unreadable_ledger_stops_nobody_and_is_read_once_it_can_be() {
    let mut world = World::new("", "50/day");
    world.end(100, Outcome::Ok);
    world.restart();
    // Another folder takes the ledger's place, as its last writer may still be closing the file.
    let (home, aside) = (world.home.path(), tempdir().unwrap());
    let moved = aside.path().join("home");
    std::fs::rename(home, &moved).unwrap();
    std::fs::create_dir_all(home.join("ledger.sqlite")).unwrap();
    std::fs::copy(moved.join("keys.json"), home.join("keys.json")).unwrap();
    assert_eq!(world.admit().await, Ok(()));
    world.keyring.spend(&world.caller(&world.secret), 50);
    assert_eq!(world.admit().await, Err("--tokens"));

    std::fs::remove_dir_all(home).unwrap();
    std::fs::rename(moved, home).unwrap();
    world.assert_spent(150).await;
}
