//! A running gateway's view of the keys, while commands change them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use keys::{Anonymous, Caller, Denied, KeyStore, Keyring, Name, Permissions};
use ledger::{Ledger, Outcome, Record};
use tempfile::{TempDir, tempdir};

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

fn gateway() -> (TempDir, KeyStore, Keyring) {
    let home = tempdir().unwrap();
    let (store, keyring) = (KeyStore::new(home.path()), Keyring::open(home.path()));
    (home, store, keyring.unwrap())
}

fn caller(keyring: &Keyring, secret: &str) -> Caller {
    keyring.identify(Some(secret), Anonymous::Never).unwrap()
}

fn record(home: &TempDir, output_tokens: u64, outcome: Outcome) {
    let ledger = Ledger::open(home.path()).unwrap();
    ledger.record(Record {
        client: name().to_string(),
        output_tokens,
        outcome,
        ..Record::new(SystemTime::now())
    });
    ledger.flush();
}

#[test]
fn every_change_is_seen_at_once() {
    let (_home, store, keyring) = gateway();
    let mut secret = store.add(name(), Permissions::default()).unwrap();
    for _ in 0..20 {
        assert_eq!(caller(&keyring, &secret).name(), "n8n");
        store.rotate(&name()).unwrap();
        let old = std::mem::replace(&mut secret, store.rotate(&name()).unwrap());
        let denied = keyring.identify(Some(&old), Anonymous::Always);
        assert_eq!(denied, Err(Denied::Unknown));
    }
    store.remove(&name()).unwrap();
    let denied = keyring.identify(Some(&secret), Anonymous::UntilAKeyExists);
    assert_eq!(denied, Err(Denied::Unknown));
}

#[test]
fn loopback_needs_no_key_until_one_exists() {
    let (_home, store, keyring) = gateway();
    let anonymous = |alone| Ok(Caller::Anonymous { alone });
    let sdk = Some("sk-placeholder");
    assert_eq!(
        keyring.identify(sdk, Anonymous::UntilAKeyExists),
        anonymous(true)
    );
    assert_eq!(
        keyring.identify(None, Anonymous::Never),
        Err(Denied::Missing)
    );
    store.add(name(), Permissions::default()).unwrap();
    assert_eq!(
        keyring.identify(None, Anonymous::UntilAKeyExists),
        Err(Denied::Missing)
    );
    assert_eq!(keyring.identify(sdk, Anonymous::Always), anonymous(false));
}

#[test]
fn the_file_is_private_and_holds_no_secret() {
    let (home, store, _) = gateway();
    let secret = store.add(name(), Permissions::default()).unwrap();
    let path = home.path().join("keys.json");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!fs::read_to_string(path).unwrap().contains(&secret[7..]));
}

#[test]
fn a_file_that_cannot_be_read_lets_nobody_in_and_is_kept() {
    let (home, store, keyring) = gateway();
    let secret = store.add(name(), Permissions::default()).unwrap();
    let path = home.path().join("keys.json");
    let good = fs::read_to_string(&path).unwrap();
    for (text, cause) in [(&good[..40], "damaged"), (r#"{"version": 2}"#, "version 2")] {
        fs::write(&path, text).unwrap();
        let denied = keyring.identify(None, Anonymous::UntilAKeyExists);
        assert_eq!(denied, Err(Denied::Unreadable));
        let error = store.rotate(&name()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
    fs::write(&path, format!("\u{feff}{}", good.replace('\n', "\r\n"))).unwrap();
    assert_eq!(caller(&keyring, &secret).name(), "n8n");
}

#[test]
fn keys_that_are_added_at_once_are_all_kept() {
    let (_home, store, _) = gateway();
    std::thread::scope(|scope| {
        for number in 0..8 {
            let (store, name) = (&store, number.to_string().parse().unwrap());
            scope.spawn(move || store.add(name, Permissions::default()).unwrap());
        }
    });
    assert_eq!(store.list().unwrap().len(), 8);
}

#[test]
fn rotating_a_secret_keeps_the_usage() {
    let (_home, store, keyring) = gateway();
    let first = caller(&keyring, &store.add(name(), limits("2/hour", "")).unwrap());
    assert_eq!(
        [keyring.admit(&first), keyring.admit(&first)],
        [Ok(()), Ok(())]
    );
    let second = caller(&keyring, &store.rotate(&name()).unwrap());
    let limited = keyring.admit(&second).unwrap_err();
    assert!(limited.to_string().contains("--rate limit of 2/hour"));
    assert!(limited.retry_after > Duration::from_secs(3500));
    assert_eq!(keyring.admit(&Caller::Owner), Ok(()));
}

#[test]
fn a_restart_keeps_what_was_spent_and_forgets_what_was_refused() {
    let (home, store, _) = gateway();
    // An earlier holder of the name.
    record(&home, 1000, Outcome::Ok);
    std::thread::sleep(Duration::from_millis(2));
    let secret = store.add(name(), limits("3/hour", "100/day")).unwrap();
    record(&home, 60, Outcome::Cancelled);
    record(&home, 0, Outcome::Refused);

    let keyring = Keyring::open(home.path()).unwrap();
    let client = caller(&keyring, &secret);
    assert_eq!(
        [keyring.admit(&client), keyring.admit(&client)],
        [Ok(()), Ok(())]
    );
    assert_eq!(keyring.admit(&client).unwrap_err().flag, "--rate");
    keyring.spend(&client, 40);
    assert_eq!(keyring.admit(&client).unwrap_err().flag, "--tokens");
}

#[test]
fn a_new_limit_counts_what_was_spent_before_it() {
    let (home, store, keyring) = gateway();
    let secret = store.add(name(), Permissions::default()).unwrap();
    assert_eq!(keyring.admit(&caller(&keyring, &secret)), Ok(()));
    record(&home, 100, Outcome::Ok);
    for (limit, is_reached) in [("100/day", true), ("101/day", false)] {
        store
            .set(&name(), |grant| *grant = limits("", limit))
            .unwrap();
        let admitted = keyring.admit(&caller(&keyring, &secret));
        assert_eq!(admitted.is_err(), is_reached);
    }
}
