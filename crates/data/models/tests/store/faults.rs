//! Pulls that the network or the disk cuts short.

use std::fs;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::{TestEnv, assert_fails, gguf};

fn weights() -> Vec<u8> {
    gguf("llama", 1000)
}

fn env() -> TestEnv {
    let env = TestEnv::new();
    env.hub.put("m-Q4_K_M.gguf", weights());
    env
}

/// The path of the partial download of a file with these contents.
fn partial(env: &TestEnv, contents: &[u8]) -> PathBuf {
    let [repository, file] = [b"org/model", contents].map(|it| hex::encode(Sha256::digest(it)));
    let folder = env
        .home()
        .join(format!("models/staging/{repository}/downloads"));
    fs::create_dir_all(&folder).unwrap();
    folder.join(format!("{file}.partial"))
}

#[track_caller]
fn assert_pulls(env: &TestEnv, offsets: &[usize]) {
    let model = env.pull("Org/Model").unwrap();
    assert_eq!(fs::read(model.path).unwrap(), weights());
    assert_eq!(env.hub.state().offsets, offsets);
    assert!(env.entries("staging").is_empty());
}

#[test]
fn a_pull_that_is_cut_off_twice_resumes() {
    let env = env();
    env.hub.state().cuts = vec![500, 1000];
    assert_pulls(&env, &[0, 1000, 1500]);
}

#[test]
fn a_pull_goes_on_from_an_earlier_one_or_else_starts_over() {
    for (kept, ignores_range, offsets) in [
        (weights()[..700].to_vec(), false, &[700][..]),
        (weights()[..700].to_vec(), true, &[700]),
        (vec![7; 700], false, &[700, 0]),
        (vec![7; 9000], false, &[9000, 0]),
    ] {
        let env = env();
        env.hub.state().ignores_range = ignores_range;
        fs::write(partial(&env, &weights()), kept).unwrap();
        assert_pulls(&env, offsets);
    }
}

#[test]
fn a_disk_that_fills_lists_nothing_and_prune_frees_the_rest() {
    let env = env();
    env.hub.put("mmproj-F16.gguf", gguf("clip", 8));
    // The weights arrive, and then the kernel says that there is no space.
    std::os::unix::fs::symlink("/dev/full", partial(&env, &gguf("clip", 8))).unwrap();
    assert_fails(env.pull("Org/Model"), "No space left on device");
    assert!(env.names().is_empty() && env.entries("blobs").is_empty());

    let freed = env.prune().unwrap();
    assert_eq!(freed[0].bytes, weights().len() as u64);
    assert!(env.entries("staging").is_empty());
    assert_pulls(&env, &[0; 4]);
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_it_is_downloaded() {
    let env = env();
    env.hub.state().listed_size = Some(9_000_000_000_000_000);
    assert_fails(env.pull("Org/Model"), "9.0 PB more is needed");
    assert_eq!(env.hub.downloads(".gguf"), 0);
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
        let env = TestEnv::new();
        env.hub.put("m-Q4_K_M.gguf", contents);
        assert_fails(
            env.pull("Org/Model"),
            &format!("Org/Model/m-Q4_K_M.gguf {expected}"),
        );
        assert!(env.names().is_empty());
    }
}
