//! Local files, names, and the stored records.

use std::fs;

use models::Projector;
use serde_json::{Value as Json, json};

use crate::{World, assert_fails, gguf, no_quantizer};

#[test]
fn a_local_file_is_used_in_place_and_listed_only_once_pulled() {
    let world = World::new();
    let bytes = gguf("qwen3", 8);
    let path = world.file("my é.gguf", &bytes);
    let model = world.store.find(&path).unwrap().unwrap();
    assert_eq!(
        json!(model),
        json!({
            "name": "my é", "path": path, "bytes": bytes.len(),
            "architecture": "qwen3", "quantization": "F32", "task": "generation",
            "shards": [path], "projector": null, "origin": null,
        })
    );
    assert!(!world.home().exists());

    assert_eq!(world.pull(&path).unwrap(), model);
    assert_eq!(world.store.get("my é").unwrap().unwrap(), model);
    assert_eq!(world.store.get(&path).unwrap(), None);
    assert!(world.entries("blobs").is_empty());

    fs::write(&path, gguf("llama", 64)).unwrap();
    assert_eq!(world.store.list()[0].architecture, "llama");
    fs::remove_file(&path).unwrap();
    assert_fails(world.store.find("my é"), "missing");
}

#[test]
fn only_a_chosen_name_replaces_a_model() {
    let world = World::new();
    let first = world.file("a/model.gguf", &gguf("llama", 8));
    let second = world.file("b/model.gguf", &gguf("qwen3", 8));
    world.pull(&first).unwrap();
    world.pull(&first).unwrap();
    assert_fails(world.pull(&second), "already stored as model");

    let pull_as = |name| world.store.pull(&second, Some(name), &no_quantizer);
    pull_as("model").unwrap();
    assert_eq!(world.store.list()[0].architecture, "qwen3");
    for name in ["", "org/repo", "../x", "-x", "a\nb"] {
        assert_fails(pull_as(name), "cannot name a model");
    }
}

#[test]
fn what_is_no_model_gets_a_clear_error() {
    let world = World::new();
    let projector = world.file("mmproj.gguf", &gguf("clip", 8));
    for (text, expected) in [
        ("models/absent.gguf", "there is no file models/absent.gguf"),
        ("./absent", "there is no file"),
        ("absent", "is not a stored model"),
        ("", "is not a stored model"),
        ("https://example.com/m.gguf", "is not a stored model"),
        (world.root.path().to_str().unwrap(), "is a folder"),
        (&projector, "is a vision projector"),
    ] {
        assert_fails(world.store.find(text), expected);
        assert_fails(world.pull(text), expected);
        assert_eq!(world.store.get(text).unwrap(), None);
    }
    assert_eq!(world.hub.state().requests, 0);
}

#[test]
fn the_stored_format_is_the_released_one() {
    let world = World::new();
    world.hub.put("m-Q4_K_M.gguf", gguf("llama", 8));
    let model = world.pull("Org/Model").unwrap();
    let hash = files::sha256(&model.path).unwrap();
    assert!(
        model
            .path
            .ends_with(format!("models/blobs/sha256-{hash}.gguf"))
    );

    let key = "303c5fe19e217eca14315742322305f6f03e367bf274d95ea15ae73cfa2bf641";
    let record = fs::read(world.home().join(format!("models/records/{key}.json"))).unwrap();
    assert_eq!(
        serde_json::from_slice::<Json>(&record).unwrap(),
        json!({
            "version": 1, "name": "Org/Model:Q4_K_M", "architecture": "llama", "quantization": "F32",
            "task": "generation",
            "origin": {"repository": "Org/Model", "revision": crate::hub::COMMIT, "tag": "Q4_K_M"},
            "files": [{"role": "weights", "bytes": model.bytes, "sha256": hash}],
        })
    );
}

#[test]
fn an_unreadable_record_is_refused_and_hides_no_other() {
    let world = World::new();
    let path = world.file("bad.gguf", &gguf("llama", 8));
    world.pull(&path).unwrap();
    let record = world.entries("records").remove(0);
    let mut adapted: Json = serde_json::from_slice(&fs::read(&record).unwrap()).unwrap();
    adapted["files"] = json!([adapted["files"][0], adapted["files"][0]]);
    adapted["files"][1]["role"] = json!("adapter");
    world
        .store
        .pull("bad", Some("good"), &no_quantizer)
        .unwrap();

    for (contents, expected) in [
        (json!({"version": 1}), "is damaged"),
        (adapted, "of the kind \"adapter\""),
        (json!({"version": 2}), "has version 2"),
    ] {
        fs::write(&record, contents.to_string()).unwrap();
        assert_fails(world.store.get("bad"), expected);
        assert_eq!(world.names(), ["good"]);
        assert!(world.store.problems()[0].to_string().contains(expected));
    }
    assert_fails(world.pull(&path), "has version 2");
    assert_fails(world.store.remove("bad", &[]), "has version 2");
    assert_fails(world.store.prune(&[]), "has version 2");
}

#[test]
fn a_local_projector_stays_with_its_model() {
    let world = World::new();
    let path = world.file("m.gguf", &gguf("llama", 8));
    let projector = world.file("mmproj.gguf", &gguf("clip", 64));
    let plain = world.pull(&path).unwrap();
    assert_fails(Projector::at(path.as_ref()), "is not a projector");

    let checked = Projector::at(projector.as_ref()).unwrap();
    let model = world.store.set_projector("m", &checked).unwrap();
    assert_eq!(model.projector, Some(projector.into()));
    assert_eq!(model.bytes, plain.bytes + gguf("clip", 64).len() as u64);
    assert_eq!(model.bytes, plain.bytes + model.projector_bytes());
    assert_eq!(world.pull(&path).unwrap(), model);
    assert_eq!(world.store.list(), [model]);
}
