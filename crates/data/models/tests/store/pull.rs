//! Pulls of GGUF repositories, and the hub's faults.

use std::fs;

use models::{Hub, Store};

use crate::{TestEnv, assert_fails, gguf, no_quantizer};

fn env() -> TestEnv {
    let env = TestEnv::new();
    env.hub.put("README.md", "");
    env.hub.put("m-Q8_0.gguf", gguf("llama", 16));
    env.hub.put("mmproj-Q4_K_M.gguf", gguf("clip", 8));
    env.hub.put("sub folder/m#1-Q4_K_M.gguf", gguf("llama", 8));
    env
}

#[test]
fn every_spelling_is_one_model_and_needs_no_network_once_stored() {
    let env = env();
    assert_eq!(env.store.find("org/model").unwrap(), None);
    assert_eq!(env.hub.state().requests, 0);

    let model = env.pull("org/model").unwrap();
    assert_eq!(model.name, "Org/Model:Q4_K_M");
    assert_eq!(fs::read(&model.path).unwrap(), gguf("llama", 8));
    let projector = model.projector.as_ref().unwrap();
    assert_eq!(fs::read(projector).unwrap(), gguf("clip", 8));
    let requests = env.hub.state().requests;
    for text in [
        "Org/Model",
        "org/model:q4_k_m",
        "hf.co/Org/Model:Q4_K_M",
        "hf://Org/Model",
        "https://huggingface.co/Org/Model",
    ] {
        assert_eq!(env.pull(text).unwrap(), model);
        assert_eq!(env.store.find(text).unwrap().unwrap(), model);
        assert_eq!(env.store.get(text).unwrap().unwrap(), model);
    }
    assert_eq!(env.store.find("Org/Model:Q8_0").unwrap(), None);
    assert_eq!(env.hub.state().requests, requests);
    assert_eq!(env.store.list(), [model]);
    assert!(env.entries("staging").is_empty());
}

#[test]
fn names_and_tags_for_one_file_share_its_blob() {
    let env = env();
    let named = env
        .store
        .pull("Org/Model:Q8_0", Some("Tiny"), &no_quantizer)
        .unwrap();
    assert_eq!(env.names(), ["Tiny"]);
    assert_eq!(env.store.get("tiny").unwrap().unwrap(), named);
    assert_eq!(env.store.find("org/model:q8_0").unwrap().unwrap(), named);

    env.pull("org/model:q8_0").unwrap();
    env.pull("org/model:m-Q8_0.gguf").unwrap();
    assert_eq!(env.names(), ["Org/Model:M-Q8_0", "Org/Model:Q8_0", "Tiny"]);
    assert_eq!(
        env.hub.state().served,
        ["m-Q8_0.gguf", "mmproj-Q4_K_M.gguf"]
    );
    assert_eq!(env.entries("blobs").len(), 2);
}

#[test]
fn no_tag_means_what_it_meant_at_the_first_pull() {
    let env = TestEnv::new();
    env.hub.put("m-Q8_0.gguf", gguf("llama", 8));
    env.pull("Org/Model:Q8_0").unwrap();
    assert_eq!(env.store.find("Org/Model").unwrap(), None);

    let model = env.pull("Org/Model").unwrap();
    assert_eq!(model.name, "Org/Model:Q8_0");
    assert_eq!(env.hub.downloads(".gguf"), 1);
    assert_eq!(env.store.get("org/model").unwrap(), Some(model));
    assert_eq!(env.store.get("Org/Model:Q4_K_M").unwrap(), None);
    assert_eq!(
        env.store.remove("Org/Model", &[]).unwrap().name,
        "Org/Model:Q8_0"
    );
}

#[test]
fn concurrent_pulls_download_once() {
    let env = env();
    std::thread::scope(|scope| {
        for text in ["Org/Model", "org/model", "hf.co/Org/Model", "Org/Model"] {
            scope.spawn(|| env.pull(text).unwrap());
        }
    });
    assert_eq!(env.hub.downloads("1-Q4_K_M.gguf"), 1);
    assert_eq!(env.names(), ["Org/Model:Q4_K_M"]);
}

#[test]
fn a_pull_mends_a_lost_blob_or_a_damaged_record() {
    let env = env();
    let model = env.pull("Org/Model").unwrap();
    fs::remove_file(&model.path).unwrap();
    assert_fails(env.store.find("Org/Model"), "missing or damaged");
    assert!(env.names().is_empty());
    assert_eq!(env.pull("Org/Model").unwrap(), model);

    fs::write(&env.entries("records")[0], "{").unwrap();
    assert_fails(env.store.find("Org/Model"), "is damaged");
    assert_eq!(env.pull("Org/Model").unwrap(), model);
}

#[test]
fn a_gated_repository_needs_its_token() {
    let env = env();
    env.hub.state().gate = Some("secret");
    assert_fails(env.pull("Org/Model"), "Org/Model is gated");

    let store = Store::with_hub(&env.home(), Hub::new(&env.hub.endpoint, Some("secret")));
    assert!(store.pull("Org/Model", None, &no_quantizer).is_ok());
    assert!(!format!("{store:?}").contains("secret"));
}

#[test]
fn refusals_are_explained_and_store_nothing() {
    let env = env();
    assert_fails(env.pull("Org/Other"), "Org/Other is not on the hub");
    assert_fails(
        env.pull("Org/Model:Q2_K"),
        "it has m-Q8_0.gguf, sub folder/",
    );

    env.hub.put("m-F16.gguf", "<html>Sign in</html>");
    assert_fails(
        env.pull("Org/Model:F16"),
        "Org/Model/m-F16.gguf is an HTML page",
    );
    env.hub.state().corrupt = true;
    assert_fails(env.pull("Org/Model"), "SHA-256");
    for (status, expected) in [(401, "HF_TOKEN"), (403, "private"), (200, "HF_ENDPOINT")] {
        env.hub.state().outage = Some(status);
        assert_fails(env.pull("Org/Model"), expected);
    }
    assert!(env.names().is_empty() && env.entries("blobs").is_empty());
}

#[test]
fn hostile_file_names_are_ignored() {
    let env = TestEnv::new();
    for path in [
        "../../m-Q4_K_M.gguf",
        "/m-Q4_K_M.gguf",
        "\x1b[2J-Q4_K_M.gguf",
    ] {
        env.hub.put(path, gguf("llama", 8));
    }
    assert_fails(env.pull("Org/Model"), "holds no GGUF");
}
