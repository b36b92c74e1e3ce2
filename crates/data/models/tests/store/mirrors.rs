//! Pulls from mirrors that name a commit and serve its files, but cannot list them.

use std::fs;

use models::{Hub, Store};

use crate::hub::{COMMIT, Mirror};
use crate::llama::Llama;
use crate::{World, assert_fails, gguf, no_quantizer};

const WITH_HASHES: [Mirror; 2] = [Mirror::Direct, Mirror::Linked];
const WITH_SIZES: [Mirror; 3] = [Mirror::Direct, Mirror::Linked, Mirror::Redirecting];

fn weights() -> Vec<u8> {
    gguf("llama", 1000)
}

fn world(mirror: Mirror) -> World {
    let world = World::new();
    world.hub.state().unlisted = Some(mirror);
    world.hub.put("m-Q4_K_M.gguf", weights());
    world
}

#[test]
fn a_model_is_pulled_at_the_commit_that_was_named() {
    for mirror in WITH_SIZES {
        let world = world(mirror);
        let pulled = world.pull("Org/Model").unwrap();
        assert_eq!(fs::read(pulled.path).unwrap(), weights());
        assert_eq!(pulled.origin.unwrap().revision, COMMIT);
    }
}

#[test]
fn a_conversion_gives_what_it_gives_from_the_hub() {
    let convert = |unlisted| {
        let (world, mut llama) = (World::new(), Llama::new());
        llama.shards = 2;
        llama.upload(&world.hub);
        world.hub.state().unlisted = unlisted;
        fs::read(world.pull("Org/Model:F16").unwrap().path).unwrap()
    };
    let expected = convert(None);
    for mirror in WITH_SIZES {
        assert_eq!(convert(Some(mirror)), expected);
    }
}

#[test]
fn only_the_files_that_are_needed_are_asked_about() {
    let world = world(Mirror::Direct);
    for other in ["README.md", "m-Q8_0.gguf", "onnx/model.onnx"] {
        world.hub.put(other, "unwanted");
    }
    world.pull("Org/Model").unwrap();
    // The repository, its listing, the file's headers and the file.
    assert_eq!(world.hub.state().requests, 4);
}

#[test]
fn a_download_is_checked_and_resumes() {
    for mirror in WITH_HASHES {
        let world = world(mirror);
        world.hub.state().corrupt = true;
        assert_fails(world.pull("Org/Model"), "SHA-256");

        world.hub.state().corrupt = false;
        world.hub.state().cuts = vec![500];
        world.pull("Org/Model").unwrap();
        assert_eq!(world.hub.state().offsets, [0, 0, 500]);
    }
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_it_is_downloaded() {
    for mirror in WITH_SIZES {
        let world = world(mirror);
        world.hub.state().listed_size = Some(9_000_000_000_000_000);
        assert_fails(world.pull("Org/Model"), "9.0 PB more is needed");
        assert_eq!(world.hub.downloads(".gguf"), 0);
    }
}

#[test]
fn a_file_of_no_size_or_of_another_is_refused() {
    assert_fails(world(Mirror::Silent).pull("Org/Model"), "it gives no size");

    let world = world(Mirror::Redirecting);
    world.hub.state().listed_size = Some(7);
    assert_fails(world.pull("Org/Model"), "not the file that was listed");
    assert!(world.names().is_empty());
}

#[test]
fn a_gated_repository_needs_its_token() {
    let world = world(Mirror::Linked);
    world.hub.state().gate = Some("secret");
    assert_fails(world.pull("Org/Model"), "Org/Model is gated");

    let store = Store::with_hub(&world.home(), Hub::new(&world.hub.endpoint, Some("secret")));
    assert!(store.pull("Org/Model", None, &no_quantizer).is_ok());
}

#[test]
fn hostile_file_names_are_ignored() {
    let world = World::new();
    world.hub.state().unlisted = Some(Mirror::Direct);
    for path in ["../../m-Q4_K_M.gguf", "\x1b[2J-Q4_K_M.gguf"] {
        world.hub.put(path, weights());
    }
    assert_fails(world.pull("Org/Model"), "holds no GGUF");
}
