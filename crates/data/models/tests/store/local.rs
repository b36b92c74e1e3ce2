//! Local files, names, and the stored records.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use models::Projector;
use serde_json::{Value as Json, json};

use crate::{TestEnv, assert_fails, gguf, no_quantizer};

#[test]
fn a_local_file_is_used_in_place_until_a_pull_copies_it() {
    let env = TestEnv::new();
    let bytes = gguf("qwen3", 8);
    let path = env.file("my é.gguf", &bytes);
    let model = env.store.find(&path).unwrap().unwrap();
    assert_eq!(
        json!(model),
        json!({
            "name": "my é", "path": path, "bytes": bytes.len(),
            "architecture": "qwen3", "quantization": "F32", "task": "generation",
            "shards": [path], "projector": null, "origin": null,
        })
    );
    assert!(!env.home().exists());

    let copy = env.pull(&path).unwrap();
    assert_eq!(env.entries("blobs"), std::slice::from_ref(&copy.path));
    assert_eq!(env.store.get(&path).unwrap(), None);

    fs::write(&path, gguf("llama", 64)).unwrap();
    assert_eq!(env.store.get("my é").unwrap().unwrap(), copy);
    assert_eq!(fs::read(&copy.path).unwrap(), bytes);
    assert_eq!(env.pull(&path).unwrap().architecture, "llama");
    fs::remove_file(&path).unwrap();
    assert_eq!(env.store.list()[0].architecture, "llama");
    assert!(env.entries("staging").is_empty());
}

#[test]
fn the_copy_of_a_private_file_is_private() {
    let env = TestEnv::new();
    let path = env.file("m.gguf", &gguf("llama", 8));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    let template = env.store.import_template("{{ messages }}").unwrap();
    for copy in [env.pull(&path).unwrap().path, template.path] {
        assert_eq!(copy.metadata().unwrap().permissions().mode() & 0o777, 0o400);
    }
}

#[test]
fn a_pull_mends_a_download_whose_header_is_damaged() {
    let env = TestEnv::new();
    let bytes = gguf("llama", 8);
    env.hub.put("m-Q4_K_M.gguf", bytes.clone());
    let blob = env.pull("Org/Model").unwrap().path;
    files::write_atomic(&blob, vec![0; bytes.len()]).unwrap();
    env.pull("Org/Model").unwrap();
    assert_eq!(fs::read(blob).unwrap(), bytes);
}

#[test]
fn a_pull_mends_a_damaged_copy() {
    let env = TestEnv::new();
    let bytes = gguf("llama", 8);
    let path = env.file("m.gguf", &bytes);
    let copy = env.pull(&path).unwrap().path;
    let mut damaged = bytes.clone();
    *damaged.last_mut().unwrap() ^= 1;
    files::write_atomic(&copy, damaged).unwrap();
    env.pull(&path).unwrap();
    assert_eq!(fs::read(copy).unwrap(), bytes);
}

#[test]
fn a_released_record_of_a_file_in_place_follows_that_file_until_it_is_pulled_again() {
    let env = TestEnv::new();
    let path = env.file("m.gguf", &gguf("qwen3", 8));
    let bytes = env.pull(&path).unwrap().bytes;
    let record = json!({
        "version": 1, "name": "m", "architecture": "qwen3", "quantization": "F32", "origin": null,
        "files": [{"role": "weights", "bytes": bytes, "path": path}],
    });
    fs::write(&env.entries("records")[0], record.to_string()).unwrap();
    fs::write(&path, gguf("llama", 64)).unwrap();
    assert_eq!(env.store.list(), [env.store.find(&path).unwrap().unwrap()]);

    let copy = env.pull(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert_eq!(env.store.list(), [copy]);
}

#[test]
fn only_a_chosen_name_replaces_a_model() {
    let env = TestEnv::new();
    let first = env.file("a/model.gguf", &gguf("llama", 8));
    let second = env.file("b/model.gguf", &gguf("qwen3", 8));
    env.pull(&first).unwrap();
    env.pull(&first).unwrap();
    assert_fails(env.pull(&second), "already stored as model");

    let pull_as = |name| env.store.pull(&second, Some(name), &no_quantizer);
    pull_as("model").unwrap();
    assert_eq!(env.store.list()[0].architecture, "qwen3");
    for name in ["", "org/repo", "../x", "-x", "a\nb"] {
        assert_fails(pull_as(name), "cannot name a model");
    }
}

#[test]
fn what_is_no_model_gets_a_clear_error() {
    let env = TestEnv::new();
    let projector = env.file("mmproj.gguf", &gguf("clip", 8));
    for (text, expected) in [
        ("models/absent.gguf", "there is no file models/absent.gguf"),
        ("./absent", "there is no file"),
        ("absent", "is not a stored model"),
        ("", "is not a stored model"),
        ("https://example.com/m.gguf", "is not a stored model"),
        (env.root.path().to_str().unwrap(), "is a folder"),
        (&projector, "is a vision projector"),
    ] {
        assert_fails(env.store.find(text), expected);
        assert_fails(env.pull(text), expected);
        assert_eq!(env.store.get(text).unwrap(), None);
    }
    assert_eq!(env.hub.state().requests, 0);
}

#[test]
fn the_stored_format_is_the_released_one() {
    let env = TestEnv::new();
    env.hub.put("m-Q4_K_M.gguf", gguf("llama", 8));
    let model = env.pull("Org/Model").unwrap();
    let hash = files::sha256(&model.path).unwrap();
    assert!(
        model
            .path
            .ends_with(format!("models/blobs/sha256-{hash}.gguf"))
    );

    let key = "303c5fe19e217eca14315742322305f6f03e367bf274d95ea15ae73cfa2bf641";
    let record = fs::read(env.home().join(format!("models/records/{key}.json"))).unwrap();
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
    let env = TestEnv::new();
    let path = env.file("bad.gguf", &gguf("llama", 8));
    env.pull(&path).unwrap();
    let record = env.entries("records").remove(0);
    let mut adapted: Json = serde_json::from_slice(&fs::read(&record).unwrap()).unwrap();
    adapted["files"] = json!([adapted["files"][0], adapted["files"][0]]);
    adapted["files"][1]["role"] = json!("adapter");
    env.store.pull("bad", Some("good"), &no_quantizer).unwrap();

    for (contents, expected) in [
        (json!({"version": 1}), "is damaged"),
        (adapted, "of the kind \"adapter\""),
        (json!({"version": 2}), "has version 2"),
    ] {
        fs::write(&record, contents.to_string()).unwrap();
        assert_fails(env.store.get("bad"), expected);
        assert_eq!(env.names(), ["good"]);
        assert!(env.store.problems()[0].to_string().contains(expected));
    }
    assert_fails(env.pull(&path), "has version 2");
    assert_fails(env.store.remove("bad", &[]), "has version 2");
    assert_fails(env.prune(), "has version 2");
}

#[test]
fn a_local_projector_stays_with_its_model() {
    let env = TestEnv::new();
    let path = env.file("m.gguf", &gguf("llama", 8));
    let projector = env.file("mmproj.gguf", &gguf("clip", 64));
    let plain = env.pull(&path).unwrap();
    assert_fails(Projector::at(path.as_ref()), "is not a projector");

    let checked = Projector::at(projector.as_ref()).unwrap();
    let blob = env.store.import(&checked.0).unwrap();
    let model = env.store.set_projector("m", &blob).unwrap();
    assert_eq!(model.projector, Some(blob.path));
    assert_eq!(model.bytes, plain.bytes + gguf("clip", 64).len() as u64);
    assert_eq!(model.bytes, plain.bytes + model.projector_bytes());
    assert_eq!(env.pull(&path).unwrap(), model);
    fs::remove_file(&model.path).unwrap();
    assert_eq!(env.pull(&path).unwrap(), model);
    assert_eq!(env.store.list(), [model]);
}
