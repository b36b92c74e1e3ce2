//! Pulls from hubs and mirrors that give some hash other than a SHA-256.

use std::fs;

use md5::Md5;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::hub::{Describe, Mirror, git_oid};
use crate::llama::Llama;
use crate::{TestEnv, assert_fails, gguf};

const WEIGHTS: &str = "m-Q4_K_M.gguf";

fn env() -> TestEnv {
    let env = TestEnv::new();
    env.hub.put(WEIGHTS, gguf("llama", 1000));
    env.hub.put("README.md", "A model.");
    env
}

fn hash<D: Digest>(bytes: &[u8]) -> String {
    hex::encode(D::digest(bytes))
}

fn md5_etag(bytes: &[u8]) -> String {
    format!("etag: \"{}\"", hash::<Md5>(bytes))
}

/// One changed bit in the weights is found by `algorithm`, and a sound download resumes.
#[track_caller]
fn assert_checked(env: &TestEnv, algorithm: &str) {
    env.hub.state().damaged = Some(WEIGHTS);
    assert_fails(env.pull("Org/Model"), &format!("has the {algorithm} "));
    assert!(env.names().is_empty());

    env.hub.state().damaged = None;
    env.hub.state().cuts = vec![500, 500];
    let pulled = env.pull("Org/Model").unwrap();
    assert_eq!(fs::read(&pulled.path).unwrap(), gguf("llama", 1000));
    assert!(env.hub.state().offsets.contains(&500));
    let name = format!("sha256-{}.gguf", hash::<Sha256>(&gguf("llama", 1000)));
    assert!(pulled.path.ends_with(name));
}

#[test]
fn a_listing_with_only_gits_hash_is_checked() {
    let env = env();
    env.hub.state().oid = Some(git_oid);
    assert_checked(&env, "SHA-1");
}

#[test]
fn a_listing_without_a_hash_is_completed_from_the_headers() {
    let env = env();
    env.hub.state().oid = Some(|_| String::new());
    assert_checked(&env, "SHA-256");
}

#[test]
fn any_hash_in_a_mirrors_headers_is_checked() {
    let cases: [(Describe, _); 4] = [
        (md5_etag, "MD5"),
        (|it| format!("etag: W/\"{}\"", git_oid(it)), "SHA-1"),
        (|it| format!("etag: \"{}\"", hash::<Sha1>(it)), "SHA-1"),
        (
            |it| md5_etag(it) + "\r\nx-checksum-sha256: " + &hash::<Sha256>(it),
            "SHA-256",
        ),
    ];
    for (headers, algorithm) in cases {
        for mirror in [Mirror::Direct, Mirror::Redirecting] {
            let env = env();
            env.hub.state().unlisted = Some(mirror);
            env.hub.state().hash_headers = Some(headers);
            assert_checked(&env, algorithm);
        }
    }
}

#[test]
fn an_etag_that_only_looks_like_a_hash_does_not_stop_a_pull() {
    let env = env();
    env.hub.state().unlisted = Some(Mirror::Direct);
    env.hub.state().hash_headers = Some(|it| md5_etag(&it.len().to_le_bytes()));
    let pulled = env.pull("Org/Model").unwrap();
    assert_eq!(fs::read(pulled.path).unwrap(), gguf("llama", 1000));
}

#[test]
fn the_small_files_of_a_conversion_are_checked() {
    for file in ["config.json", "tokenizer.json"] {
        let env = TestEnv::new();
        Llama::new().upload(&env.hub);
        env.hub.state().damaged = Some(file);
        assert_fails(env.pull("Org/Model:F16"), &format!("{file} has the SHA-1 "));
    }
}
