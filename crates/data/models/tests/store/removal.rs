//! `rm` and `prune`.

use std::fs;
use std::path::Path;

use crate::llama::Llama;
use crate::{TestEnv, assert_fails, gguf, no_quantizer};

fn env() -> TestEnv {
    let env = TestEnv::new();
    env.hub.put("m-Q4_K_M.gguf", gguf("llama", 8));
    env.hub.put("m-Q8_0.gguf", gguf("llama", 64));
    env.hub.put("mmproj-F16.gguf", gguf("clip", 8));
    env
}

#[test]
fn a_blob_goes_with_the_last_model_that_has_it() {
    let env = env();
    let small = env.pull("Org/Model").unwrap();
    let large = env.pull("Org/Model:Q8_0").unwrap();
    env.store
        .pull("Org/Model", Some("Tiny"), &no_quantizer)
        .unwrap();
    let freed = |name| env.store.remove(name, &[]).unwrap().freed_bytes;

    assert_eq!(freed("hf.co/org/model"), 0);
    assert_fails(env.store.remove("Org/Model", &[]), "is stored as Tiny");
    assert_eq!(freed("tiny"), small.bytes - small.projector_bytes());
    assert_eq!(env.store.list(), std::slice::from_ref(&large));
    assert_eq!(freed("Org/Model:Q8_0"), large.bytes);
    assert!(env.entries("blobs").is_empty() && env.entries("records").is_empty());
    assert_fails(env.store.remove("tiny", &[]), "no stored model is called");
}

#[test]
fn a_users_own_file_is_never_deleted() {
    let env = TestEnv::new();
    let path = env.file("m.gguf", &gguf("llama", 8));
    let copy = env.pull(&path).unwrap();
    assert_fails(env.store.remove(&path, &[]), "is stored as m;");
    assert_eq!(env.store.remove("m", &[]).unwrap().freed_bytes, copy.bytes);
    assert!(env.prune().unwrap().is_empty());
    assert!(Path::new(&path).exists() && env.names().is_empty());
}

#[test]
fn a_broken_model_can_be_removed() {
    let env = env();
    fs::remove_file(env.pull("Org/Model").unwrap().path).unwrap();
    env.store.remove("Org/Model", &[]).unwrap();
    assert!(env.entries("blobs").is_empty());

    env.pull("Org/Model").unwrap();
    fs::write(&env.entries("records")[0], "{").unwrap();
    assert_fails(env.prune(), "is damaged");
    env.store.remove("Org/Model", &[]).unwrap();
    assert_eq!(env.prune().unwrap().len(), 2);
}

#[test]
fn files_in_use_are_kept() {
    let env = env();
    let pull = |model| env.store.pull(model, Some("m"), &no_quantizer).unwrap();
    let first = pull("Org/Model");
    let held = files::Lock::share(&first.path).unwrap();
    assert_fails(env.store.remove("m", &[]), "m is in use");

    let second = pull("Org/Model:Q8_0");
    assert!(env.prune().unwrap().is_empty());
    drop(held);
    let freed = env.prune().unwrap();
    assert_eq!((freed.len(), &freed[0].path), (1, &first.path));
    assert_eq!(env.store.list(), [second]);
}

#[test]
fn prune_leaves_a_pull_in_progress_alone() {
    let env = TestEnv::new();
    Llama::new().upload(&env.hub);
    let pulled = env.store.pull("Org/Model", None, &|input, out, _| {
        assert!(env.prune().unwrap().is_empty());
        fs::rename(input, out).map_err(|error| error.to_string())
    });
    assert_eq!(env.store.list(), [pulled.unwrap()]);
}
