//! Pulls of GGUF repositories, and the hub's faults.

use std::fs;

use models::{Hub, Store};

use crate::{World, assert_fails, gguf, no_quantizer};

fn world() -> World {
    let world = World::new();
    world.hub.put("README.md", "");
    world.hub.put("m-Q8_0.gguf", gguf("llama", 16));
    world.hub.put("mmproj-Q4_K_M.gguf", gguf("clip", 8));
    world
        .hub
        .put("sub folder/m#1-Q4_K_M.gguf", gguf("llama", 8));
    world
}

#[test]
fn every_spelling_is_one_model_and_needs_no_network_once_stored() {
    let world = world();
    assert_eq!(world.store.find("org/model").unwrap(), None);
    assert_eq!(world.hub.state().requests, 0);

    let model = world.pull("org/model").unwrap();
    assert_eq!(model.name, "Org/Model:Q4_K_M");
    assert_eq!(fs::read(&model.path).unwrap(), gguf("llama", 8));
    let projector = model.projector.as_ref().unwrap();
    assert_eq!(fs::read(projector).unwrap(), gguf("clip", 8));
    let requests = world.hub.state().requests;
    for text in [
        "Org/Model",
        "org/model:q4_k_m",
        "hf.co/Org/Model:Q4_K_M",
        "hf://Org/Model",
        "https://huggingface.co/Org/Model",
    ] {
        assert_eq!(world.pull(text).unwrap(), model);
        assert_eq!(world.store.find(text).unwrap().unwrap(), model);
        assert_eq!(world.store.get(text).unwrap().unwrap(), model);
    }
    assert_eq!(world.store.find("Org/Model:Q8_0").unwrap(), None);
    assert_eq!(world.hub.state().requests, requests);
    assert_eq!(world.store.list(), [model]);
    assert!(world.entries("staging").is_empty());
}

#[test]
fn names_and_tags_for_one_file_share_its_blob() {
    let world = world();
    let named = world
        .store
        .pull("Org/Model:Q8_0", Some("Tiny"), &no_quantizer)
        .unwrap();
    assert_eq!(world.names(), ["Tiny"]);
    assert_eq!(world.store.get("tiny").unwrap().unwrap(), named);
    assert_eq!(world.store.find("org/model:q8_0").unwrap().unwrap(), named);

    world.pull("org/model:q8_0").unwrap();
    world.pull("org/model:m-Q8_0.gguf").unwrap();
    assert_eq!(
        world.names(),
        ["Org/Model:M-Q8_0", "Org/Model:Q8_0", "Tiny"]
    );
    assert_eq!(
        world.hub.state().served,
        ["m-Q8_0.gguf", "mmproj-Q4_K_M.gguf"]
    );
    assert_eq!(world.entries("blobs").len(), 2);
}

#[test]
fn no_tag_means_what_it_meant_at_the_first_pull() {
    let world = World::new();
    world.hub.put("m-Q8_0.gguf", gguf("llama", 8));
    world.pull("Org/Model:Q8_0").unwrap();
    assert_eq!(world.store.find("Org/Model").unwrap(), None);

    let model = world.pull("Org/Model").unwrap();
    assert_eq!(model.name, "Org/Model:Q8_0");
    assert_eq!(world.hub.downloads(".gguf"), 1);
    assert_eq!(world.store.get("org/model").unwrap(), Some(model));
    assert_eq!(world.store.get("Org/Model:Q4_K_M").unwrap(), None);
    assert_eq!(
        world.store.remove("Org/Model", &[]).unwrap().name,
        "Org/Model:Q8_0"
    );
}

#[test]
fn concurrent_pulls_download_once() {
    let world = world();
    std::thread::scope(|scope| {
        for text in ["Org/Model", "org/model", "hf.co/Org/Model", "Org/Model"] {
            scope.spawn(|| world.pull(text).unwrap());
        }
    });
    assert_eq!(world.hub.downloads("1-Q4_K_M.gguf"), 1);
    assert_eq!(world.names(), ["Org/Model:Q4_K_M"]);
}

#[test]
fn a_pull_mends_a_lost_blob_or_a_damaged_record() {
    let world = world();
    let model = world.pull("Org/Model").unwrap();
    fs::remove_file(&model.path).unwrap();
    assert_fails(world.store.find("Org/Model"), "missing or damaged");
    assert!(world.names().is_empty());
    assert_eq!(world.pull("Org/Model").unwrap(), model);

    fs::write(&world.entries("records")[0], "{").unwrap();
    assert_fails(world.store.find("Org/Model"), "is damaged");
    assert_eq!(world.pull("Org/Model").unwrap(), model);
}

#[test]
fn a_gated_repository_needs_its_token() {
    let world = world();
    world.hub.state().gate = Some("secret");
    assert_fails(world.pull("Org/Model"), "Org/Model is gated");

    let store = Store::with_hub(&world.home(), Hub::new(&world.hub.endpoint, Some("secret")));
    assert!(store.pull("Org/Model", None, &no_quantizer).is_ok());
    assert!(!format!("{store:?}").contains("secret"));
}

#[test]
fn refusals_are_explained_and_store_nothing() {
    let world = world();
    assert_fails(world.pull("Org/Other"), "Org/Other is not on the hub");
    assert_fails(
        world.pull("Org/Model:Q2_K"),
        "it has m-Q8_0.gguf, sub folder/",
    );

    world.hub.put("m-F16.gguf", "<html>Sign in</html>");
    assert_fails(
        world.pull("Org/Model:F16"),
        "Org/Model/m-F16.gguf is an HTML page",
    );
    world.hub.state().corrupt = true;
    assert_fails(world.pull("Org/Model"), "SHA-256");
    for (status, expected) in [(401, "HF_TOKEN"), (403, "private"), (200, "HF_ENDPOINT")] {
        world.hub.state().outage = Some(status);
        assert_fails(world.pull("Org/Model"), expected);
    }
    assert!(world.names().is_empty() && world.entries("blobs").is_empty());
}

#[test]
fn hostile_file_names_are_ignored() {
    let world = World::new();
    for path in [
        "../../m-Q4_K_M.gguf",
        "/m-Q4_K_M.gguf",
        "\x1b[2J-Q4_K_M.gguf",
    ] {
        world.hub.put(path, gguf("llama", 8));
    }
    assert_fails(world.pull("Org/Model"), "holds no GGUF");
}
