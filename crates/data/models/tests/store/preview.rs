//! Descriptions of models that have not been pulled.

use crate::llama::Llama;
use crate::shards::{name, shard};
use crate::{TestEnv, assert_fails, gguf, gguf_with};

/// The preview stores nothing, and describes what the pull then stores.
#[track_caller]
fn assert_foretells(env: &TestEnv, reference: &str) {
    let preview = env.store.preview(reference).unwrap();
    assert!(!env.home().exists());
    let model = env.pull(reference).unwrap();
    assert_eq!(preview.name, model.name);
    assert_eq!(preview.header, model.header().unwrap());
    assert_eq!(preview.quantization(), model.quantization);
    assert_eq!(preview.projector_bytes, model.projector_bytes());
    // A file ends with padding.
    assert!(model.bytes - preview.bytes < 32);
}

#[test]
fn shards_and_a_projector_are_described() {
    let env = TestEnv::new();
    for number in 1..=3 {
        env.hub.put(&name(number), shard(number, 3));
    }
    env.hub.put("mmproj-F16.gguf", gguf("clip", 8));
    assert_foretells(&env, "org/model");
}

#[test]
fn a_conversion_is_described() {
    let (env, mut llama) = (TestEnv::new(), Llama::new());
    llama.shards = 2;
    llama.upload(&env.hub);
    let quantized = env.store.preview("Org/Model").unwrap();
    assert_eq!(quantized.quantization(), "Q4_K_M");
    assert!(quantized.disk_bytes > 2 * quantized.download_bytes);
    assert_foretells(&env, "Org/Model:BF16");
}

#[test]
fn only_the_header_is_downloaded_even_if_the_server_ignores_ranges() {
    let long = "x".repeat(600_000);
    let keys = [
        ("general.architecture", "llama".into()),
        ("general.description", long.as_str().into()),
    ];
    // The weights are far more than the sockets' buffers hold.
    let file = gguf_with(keys, 20 << 20);
    for ignores_range in [false, true] {
        let env = TestEnv::new();
        env.hub.put("m-Q4_K_M.gguf", file.clone());
        env.hub.state().ignores_range = ignores_range;
        let preview = env.store.preview("Org/Model").unwrap();
        let description = preview.header.metadata["general.description"].as_str();
        assert_eq!(description, Some(&*long));
        assert_eq!(preview.download_bytes, file.len() as u64);
        assert!(env.hub.state().sent_bytes < 2 * long.len());
    }
}

#[test]
fn a_disk_that_is_too_small_is_foreseen() {
    let env = TestEnv::new();
    env.hub.put("m-Q4_K_M.gguf", gguf("llama", 100_000));
    let check = || env.store.check_space_for(&env.store.preview("Org/Model")?);
    check().unwrap();
    env.hub.state().listed_size = Some(9_000_000_000_000_000);
    assert_fails(check(), "9.0 PB more is needed");
}

#[test]
fn what_is_no_model_is_named() {
    for (contents, expected) in [
        (&b"<html>Sign in</html>"[..], "is an HTML page"),
        (&gguf("llama", 1000)[..999], "is truncated"),
        (&gguf("llama", 1000)[..30], "is truncated"),
        (&gguf("clip", 8), "is a vision projector"),
        (b"", "is empty"),
    ] {
        let env = TestEnv::new();
        env.hub.put("m-Q4_K_M.gguf", contents);
        let expected = format!("Org/Model/m-Q4_K_M.gguf {expected}");
        assert_fails(env.store.preview("Org/Model"), &expected);
    }
    let env = TestEnv::new();
    Llama::new().upload(&env.hub);
    env.hub.put("model.safetensors", "<html>Sign in</html>");
    assert_fails(env.store.preview("Org/Model"), "no safetensors header");
}
