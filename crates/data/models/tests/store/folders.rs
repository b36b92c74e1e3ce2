//! Pulls of local folders of safetensors.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::json;

use crate::bert::Bert;
use crate::{TestEnv, assert_fails};

/// Writes a checkpoint, and returns its folder.
fn folder(env: &TestEnv, name: &str, bert: &Bert) -> String {
    bert.write(|file, bytes| drop(env.file(&format!("{name}/{file}"), &bytes)));
    format!("{}/{name}", env.root.path().display())
}

fn contents(folder: &str) -> Vec<Option<Vec<u8>>> {
    let paths = files::children(Path::new(folder)).unwrap();
    paths.iter().map(|path| fs::read(path).ok()).collect()
}

#[test]
fn a_folder_is_converted_and_never_changed() {
    let env = TestEnv::new();
    let path = folder(&env, "my model", &Bert::new());
    let before = contents(&path);
    assert_fails(env.store.find(&path), "convert it first");

    let model = env.pull(&format!("{path}/")).unwrap();
    assert_eq!((&*model.name, &*model.quantization), ("my model", "F16"));
    assert_eq!(env.pull(&path).unwrap().path, model.path);
    assert_eq!(
        env.pull(&format!("{path}:f32")).unwrap().name,
        "my model:F32"
    );
    assert_fails(env.pull(&format!("{path}:Q9")), "Q9 is not a quantisation");
    assert_eq!(contents(&path), before);
    assert!(env.entries("staging").is_empty());

    fs::remove_dir_all(&path).unwrap();
    assert_eq!(env.names(), ["my model", "my model:F32"]);
}

#[test]
fn another_folder_of_the_same_name_replaces_a_model_only_when_asked() {
    let (env, mut bert) = (TestEnv::new(), Bert::new());
    let first = env.pull(&folder(&env, "one/final", &bert)).unwrap();
    bert.file("sentence_bert_config.json")["max_seq_length"] = json!(4);
    let other = folder(&env, "two/final", &bert);
    assert_fails(env.pull(&other), "already stored as final");
    assert_eq!(env.entries("blobs").len(), 1);
    let second = env.store.pull(&other, Some("final"), &crate::no_quantizer);
    assert_ne!(second.unwrap().path, first.path);
}

#[test]
fn a_snapshot_in_the_hubs_cache_is_read_through_its_links() {
    let env = TestEnv::new();
    let snapshot = env.root.path().join("models--Org--Small/snapshots/0123");
    Bert::new().write(|file, bytes| {
        let link = snapshot.join(file);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(env.file(&format!("blobs/{file}"), &bytes), link).unwrap();
    });
    assert_eq!(env.pull(snapshot.to_str().unwrap()).unwrap().name, "Small");
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    let (env, mut bert) = (TestEnv::new(), Bert::new());
    folder(&env, "private", &bert);
    *bert.file("model.safetensors.index.json") =
        json!({"weight_map": {"a": "../private/model.safetensors"}});
    assert_fails(env.pull(&folder(&env, "m", &bert)), "it has no file");
}
