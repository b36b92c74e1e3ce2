//! `rm` and `prune`.

use std::fs;
use std::path::Path;

use crate::llama::Llama;
use crate::{World, assert_fails, gguf, no_quantizer};

fn world() -> World {
    let world = World::new();
    world.hub.put("m-Q4_K_M.gguf", gguf("llama", 8));
    world.hub.put("m-Q8_0.gguf", gguf("llama", 64));
    world.hub.put("mmproj-F16.gguf", gguf("clip", 8));
    world
}

#[test]
fn a_blob_goes_with_the_last_model_that_has_it() {
    let world = world();
    let small = world.pull("Org/Model").unwrap();
    let large = world.pull("Org/Model:Q8_0").unwrap();
    world
        .store
        .pull("Org/Model", Some("Tiny"), &no_quantizer)
        .unwrap();
    let freed = |name| world.store.remove(name, &[]).unwrap().freed_bytes;

    assert_eq!(freed("hf.co/org/model"), 0);
    assert_fails(world.store.remove("Org/Model", &[]), "is stored as Tiny");
    assert_eq!(freed("tiny"), small.bytes - small.projector_bytes());
    assert_eq!(world.store.list(), std::slice::from_ref(&large));
    assert_eq!(freed("Org/Model:Q8_0"), large.bytes);
    assert!(world.entries("blobs").is_empty() && world.entries("records").is_empty());
    assert_fails(world.store.remove("tiny", &[]), "no stored model is called");
}

#[test]
fn a_users_own_file_is_never_deleted() {
    let world = World::new();
    let path = world.file("m.gguf", &gguf("llama", 8));
    world.pull(&path).unwrap();
    assert_fails(world.store.remove(&path, &[]), "is stored as m;");
    assert_eq!(world.store.remove("m", &[]).unwrap().freed_bytes, 0);
    assert!(world.store.prune(&[]).unwrap().is_empty());
    assert!(Path::new(&path).exists() && world.names().is_empty());
}

#[test]
fn a_broken_model_can_be_removed() {
    let world = world();
    fs::remove_file(world.pull("Org/Model").unwrap().path).unwrap();
    world.store.remove("Org/Model", &[]).unwrap();
    assert!(world.entries("blobs").is_empty());

    world.pull("Org/Model").unwrap();
    fs::write(&world.entries("records")[0], "{").unwrap();
    assert_fails(world.store.prune(&[]), "is damaged");
    world.store.remove("Org/Model", &[]).unwrap();
    assert_eq!(world.store.prune(&[]).unwrap().len(), 2);
}

#[test]
fn files_in_use_are_kept() {
    let world = world();
    let pull = |model| world.store.pull(model, Some("m"), &no_quantizer).unwrap();
    let first = pull("Org/Model");
    let held = first.hold().unwrap();
    assert_fails(world.store.remove("m", &[]), "m is in use");

    let second = pull("Org/Model:Q8_0");
    assert!(world.store.prune(&[]).unwrap().is_empty());
    drop(held);
    let freed = world.store.prune(&[]).unwrap();
    assert_eq!((freed.len(), &freed[0].path), (1, &first.path));
    assert_eq!(world.store.list(), [second]);
}

#[test]
fn prune_leaves_a_pull_in_progress_alone() {
    let world = World::new();
    Llama::new().upload(&world.hub);
    let pulled = world.store.pull("Org/Model", None, &|input, out, _| {
        assert!(world.store.prune(&[]).unwrap().is_empty());
        fs::rename(input, out).map_err(|error| error.to_string())
    });
    assert_eq!(world.store.list(), [pulled.unwrap()]);
}
