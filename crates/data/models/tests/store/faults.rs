//! Pulls that the network or the disk cuts short.

use std::fs;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::{World, assert_fails, gguf};

fn weights() -> Vec<u8> {
    gguf("llama", 1000)
}

fn world() -> World {
    let world = World::new();
    world.hub.put("m-Q4_K_M.gguf", weights());
    world
}

/// Where a pull keeps what it has of the file with these contents.
fn partial(world: &World, contents: &[u8]) -> PathBuf {
    let [repository, file] = [b"org/model", contents].map(|it| hex::encode(Sha256::digest(it)));
    let folder = world
        .home()
        .join(format!("models/staging/{repository}/downloads"));
    fs::create_dir_all(&folder).unwrap();
    folder.join(format!("{file}.partial"))
}

#[track_caller]
fn assert_pulls(world: &World, offsets: &[usize]) {
    let model = world.pull("Org/Model").unwrap();
    assert_eq!(fs::read(model.path).unwrap(), weights());
    assert_eq!(world.hub.state().offsets, offsets);
    assert!(world.entries("staging").is_empty());
}

#[test]
fn a_pull_that_is_cut_off_twice_resumes() {
    let world = world();
    world.hub.state().cuts = vec![500, 1000];
    assert_pulls(&world, &[0, 1000, 1500]);
}

#[test]
fn a_pull_goes_on_from_an_earlier_one_or_else_starts_over() {
    for (kept, ignores_range, offsets) in [
        (weights()[..700].to_vec(), false, &[700][..]),
        (weights()[..700].to_vec(), true, &[700]),
        (vec![7; 700], false, &[700, 0]),
        (vec![7; 9000], false, &[9000, 0]),
    ] {
        let world = world();
        world.hub.state().ignores_range = ignores_range;
        fs::write(partial(&world, &weights()), kept).unwrap();
        assert_pulls(&world, offsets);
    }
}

#[test]
fn a_disk_that_fills_lists_nothing_and_prune_frees_the_rest() {
    let world = world();
    world.hub.put("mmproj-F16.gguf", gguf("clip", 8));
    // The weights arrive, and then the kernel says that there is no space.
    std::os::unix::fs::symlink("/dev/full", partial(&world, &gguf("clip", 8))).unwrap();
    assert_fails(world.pull("Org/Model"), "No space left on device");
    assert!(world.names().is_empty() && world.entries("blobs").is_empty());

    let freed = world.store.prune(&[]).unwrap();
    assert_eq!(freed[0].bytes, weights().len() as u64);
    assert!(world.entries("staging").is_empty());
    assert_pulls(&world, &[0; 4]);
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_it_is_downloaded() {
    let world = world();
    world.hub.state().listed_size = Some(9_000_000_000_000_000);
    assert_fails(world.pull("Org/Model"), "9.0 PB more is needed");
    assert_eq!(world.hub.downloads(".gguf"), 0);
}

#[test]
fn what_the_hub_has_in_place_of_a_model_is_named() {
    for (contents, expected) in [
        (&b"<html>Sign in</html>"[..], "is an HTML page"),
        (
            b"version https://git-lfs.github.com/spec/v1",
            "is a Git LFS pointer",
        ),
        (&weights()[..999], "is truncated"),
    ] {
        let world = World::new();
        world.hub.put("m-Q4_K_M.gguf", contents);
        assert_fails(
            world.pull("Org/Model"),
            &format!("Org/Model/m-Q4_K_M.gguf {expected}"),
        );
        assert!(world.names().is_empty());
    }
}
