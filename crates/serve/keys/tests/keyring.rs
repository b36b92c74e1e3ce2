//! A running gateway's view of the keys, while commands change them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use keys::{Anonymous, Caller, Denied, KeyStore, Keyring, Name, Permissions};
use tempfile::{TempDir, tempdir};

fn name() -> Name {
    "n8n".parse().unwrap()
}

fn gateway() -> (TempDir, KeyStore, Keyring) {
    let home = tempdir().unwrap();
    let (store, keyring) = (KeyStore::new(home.path()), Keyring::open(home.path()));
    (home, store, keyring.unwrap())
}

fn caller(keyring: &Keyring, secret: &str) -> Caller {
    keyring.identify(Some(secret), Anonymous::Never).unwrap()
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
fn linked_keys_are_changed_where_they_are() {
    let (shared, shared_store, shared_keyring) = gateway();
    let (home, store, keyring) = gateway();
    let [file, link] = [&shared, &home].map(|dir| dir.path().join("keys.json"));
    shared_store.add(name(), Permissions::default()).unwrap();
    std::os::unix::fs::symlink(file, link).unwrap();
    let secret = store.rotate(&name()).unwrap();
    assert_eq!(caller(&shared_keyring, &secret), caller(&keyring, &secret));
    shared_store.remove(&name()).unwrap();
    let denied = keyring.identify(Some(&secret), Anonymous::Never);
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
