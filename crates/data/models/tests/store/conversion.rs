//! Pulls of safetensors repositories.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use half::f16;
use models::gguf::{Header, TensorType, Value};
use serde_json::json;

use crate::llama::Llama;
use crate::{TestEnv, assert_fails, gguf};

type Change = fn(&mut Llama);

fn env(change: impl Fn(&mut Llama)) -> TestEnv {
    let (env, mut llama) = (TestEnv::new(), Llama::new());
    change(&mut llama);
    llama.upload(&env.hub);
    env
}

/// The dimensions and the values of a tensor.
pub fn tensor(path: &Path, name: &str) -> (Vec<u64>, Vec<f32>) {
    let mut tensors = Header::read(path).unwrap().tensors.into_iter();
    let info = tensors.find(|info| info.name == name).unwrap();
    let file = fs::read(path).unwrap();
    let data = &file[info.offset.try_into().unwrap()..][..info.bytes.try_into().unwrap()];
    let values = if info.ggml_type == TensorType::F32.id {
        data.as_chunks()
            .0
            .iter()
            .map(|raw| f32::from_le_bytes(*raw))
            .collect()
    } else {
        data.as_chunks()
            .0
            .iter()
            .map(|raw| f16::from_le_bytes(*raw).to_f32())
            .collect()
    };
    (info.dims, values)
}

pub fn rows(order: &[u8], width: u8) -> Vec<f32> {
    let row = |index: &u8| (index * width..(index + 1) * width).map(f32::from);
    order.iter().flat_map(row).collect()
}

#[track_caller]
pub fn assert_metadata(path: &Path, expected: &[(&str, Value)]) {
    let header = Header::read(path).unwrap();
    for (key, value) in expected {
        assert_eq!(header.metadata.get(*key), Some(value), "{key}");
    }
}

#[test]
fn tensors_are_renamed_and_the_rotary_ones_reordered() {
    for (dtype, shards) in [("BF16", 1), ("F16", 3), ("F32", 2)] {
        let env = env(|llama| (llama.dtype, llama.shards) = (dtype, shards));
        let model = env.pull("Org/Model:f16").unwrap();
        assert_eq!(
            (&*model.architecture, &*model.quantization),
            ("llama", "F16")
        );
        assert_eq!(Header::read(&model.path).unwrap().tensors.len(), 12);

        let interleaved = [0, 2, 1, 3, 4, 6, 5, 7];
        for (name, dims, values) in [
            ("blk.0.attn_q.weight", vec![8, 8], rows(&interleaved, 8)),
            ("blk.0.attn_q.bias", vec![8], rows(&interleaved, 1)),
            (
                "blk.0.attn_k.weight",
                vec![8, 4],
                rows(&interleaved[..4], 8),
            ),
            ("blk.0.attn_v.weight", vec![8, 4], rows(&[0], 32)),
            ("blk.0.ffn_down.weight", vec![3, 8], rows(&[0], 24)),
            ("output_norm.weight", vec![8], rows(&[0], 8)),
        ] {
            assert_eq!(tensor(&model.path, name), (dims, values), "{name}");
        }
    }
}

#[test]
fn the_tokenizer_and_the_sizes_become_metadata() {
    let env = env(|_| ());
    let tokens = ["a", "Ġ", "Ġa", "<s>", "<end>", "<think>", "[PAD6]"].map(String::from);
    assert_metadata(
        &env.pull("Org/Model:F16").unwrap().path,
        &[
            ("llama.context_length", 64_u32.into()),
            ("llama.attention.head_count_kv", 1_u32.into()),
            ("llama.rope.dimension_count", 4_u32.into()),
            ("llama.rope.freq_base", 1e5_f32.into()),
            ("tokenizer.ggml.pre", "smollm".into()),
            ("tokenizer.ggml.tokens", tokens.to_vec().into()),
            (
                "tokenizer.ggml.token_type",
                vec![1, 1, 1, 3, 3, 4, 5].into(),
            ),
            ("tokenizer.ggml.merges", vec!["Ġ a".to_owned()].into()),
            ("tokenizer.ggml.bos_token_id", 3_u32.into()),
            ("tokenizer.ggml.eos_token_id", 4_u32.into()),
            ("tokenizer.ggml.eot_token_id", 3_u32.into()),
            ("tokenizer.ggml.add_bos_token", false.into()),
            ("tokenizer.chat_template", "inline".into()),
        ],
    );
}

#[test]
fn llama3_brings_an_output_matrix_rope_divisors_and_a_bos() {
    let env = env(|llama| {
        llama.config["tie_word_embeddings"] = json!(false);
        llama.tensors.push(("lm_head.weight".into(), vec![7, 8]));
        llama.config["rope_scaling"] = json!({
            "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 64,
        });
        llama.tokenizer["post_processor"] = json!({"type": "Sequence", "processors": [
            {"type": "ByteLevel"},
            {"type": "TemplateProcessing",
             "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
        ]});
    });
    env.hub.put("chat_template.jinja", "from the file");
    let path = env.pull("Org/Model:F16").unwrap().path;
    assert_eq!(tensor(&path, "output.weight").0, [8, 7]);
    assert_eq!(tensor(&path, "rope_freqs.weight").1, [1.0, 8.0]);
    assert_metadata(
        &path,
        &[
            ("tokenizer.ggml.add_bos_token", true.into()),
            ("tokenizer.ggml.add_eos_token", false.into()),
            ("tokenizer.chat_template", "from the file".into()),
        ],
    );
}

#[test]
fn a_failed_quantisation_lists_nothing_and_is_retried_without_a_download() {
    let env = env(|_| ());
    let broken = env.store.pull("Org/Model", None, &|_, out, _| {
        fs::write(out, "half").unwrap();
        Err("no engine".into())
    });
    assert_fails(broken, "cannot quantise Org/Model:Q4_K_M: no engine");
    assert!(env.names().is_empty() && env.entries("blobs").is_empty());

    let model = env.store.pull("Org/Model", None, &|input, out, tag| {
        assert_eq!(tag, "Q4_K_M");
        assert_eq!(Header::read(input).unwrap().quantization(), Some("F16"));
        let folder = input.parent().unwrap();
        assert!(folder.is_absolute() && out.parent() == Some(folder));
        assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
        assert_eq!(fs::metadata(folder).unwrap().permissions().mode() & 0o77, 0);
        fs::write(out, gguf("llama", 8)).map_err(|error| error.to_string())
    });
    assert_eq!(fs::read(model.unwrap().path).unwrap(), gguf("llama", 8));
    assert_eq!(env.hub.downloads(".safetensors"), 1);
    assert!(env.entries("staging").is_empty());
}

#[test]
fn a_link_from_the_quantiser_is_not_followed() {
    let env = env(|_| ());
    let outside = env.root.path().join("private.gguf");
    fs::write(&outside, gguf("llama", 8)).unwrap();
    let result = env.store.pull("Org/Model", None, &|_, out, _| {
        std::os::unix::fs::symlink(&outside, out).map_err(|error| error.to_string())
    });
    assert_fails(result, "wrote no file");
}

#[test]
fn what_cannot_be_converted_is_refused_before_the_weights_are_downloaded() {
    let cases: [(Change, &str); 8] = [
        (
            |l| l.config = json!({"architectures": ["GPT2LMHeadModel"]}),
            "GPT2LMHeadModel",
        ),
        (
            |l| l.config["quantization_config"] = json!({}),
            "already quantised",
        ),
        (
            |l| l.config["rope_scaling"] = json!({"type": "longrope"}),
            "longrope",
        ),
        (
            |l| l.config["num_attention_heads"] = json!(0),
            "num_attention_heads is 0",
        ),
        (|l| l.config["vocab_size"] = json!(5), "token 5 is outside"),
        (
            |l| l.tokenizer["model"]["type"] = json!("Unigram"),
            "Unigram",
        ),
        (
            |l| l.tokenizer["normalizer"] = json!({"type": "Lowercase"}),
            "Lowercase",
        ),
        (
            |l| l.tokenizer["pre_tokenizer"] = json!({"type": "Metaspace"}),
            "Metaspace",
        ),
    ];
    for (change, expected) in cases {
        let env = env(change);
        assert_fails(env.pull("Org/Model"), expected);
        assert_fails(env.pull("Org/Model"), "pull a GGUF");
        assert_eq!(env.hub.downloads(".safetensors"), 0);
    }

    let env = env(|llama| llama.shards = 3);
    assert_fails(env.pull("Org/Model:Q9"), "Q9 is not a quantisation");
    env.hub.state().files.remove("model-2.safetensors");
    assert_fails(env.pull("Org/Model"), "no file \"model-2.safetensors\"");
    assert_eq!(env.hub.downloads(".safetensors"), 0);
}

#[test]
fn weights_that_do_not_fit_the_configuration_are_refused() {
    let cases: [(Change, &str); 5] = [
        (
            |l| l.config["tie_word_embeddings"] = json!(false),
            "\"lm_head.weight\" is missing",
        ),
        (
            |l| l.config["intermediate_size"] = json!(4),
            "[3, 8] instead of [4, 8]",
        ),
        (
            |l| l.tensors.push(("extra".into(), vec![1])),
            "\"extra\" is no part",
        ),
        (|l| l.dtype = "I16", "the type \"I16\""),
        (|l| l.scale = 1e6, "values that F16 cannot hold"),
    ];
    for (change, expected) in cases {
        assert_fails(env(change).pull("Org/Model"), expected);
    }

    let env = env(|_| ());
    env.hub
        .state()
        .files
        .get_mut("model.safetensors")
        .unwrap()
        .pop();
    assert_fails(env.pull("Org/Model"), "past the end");
    env.hub.put("model.safetensors", [0xff; 16]);
    assert_fails(env.pull("Org/Model"), "no safetensors header");
}
