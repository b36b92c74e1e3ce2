//! Pulls of BERT and its kin.

use std::fs;

use models::{Model, Task, Tokenizer};
use serde_json::{Value as Json, json};

use crate::bert::Bert;
use crate::conversion::{assert_metadata, rows, tensor};
use crate::{TestEnv, assert_fails};

const CONFIG: &str = "config.json";
const POOLING: &str = "1_Pooling/config.json";
const TOKENIZER: &str = "tokenizer.json";

type Change = fn(&mut Bert);

fn env(change: impl Fn(&mut Bert)) -> TestEnv {
    let (env, mut bert) = (TestEnv::new(), Bert::new());
    change(&mut bert);
    bert.write(|name, bytes| env.hub.put(name, bytes));
    env
}

fn as_classifier(bert: &mut Bert, class: &str) {
    bert.files
        .retain(|name, _| [CONFIG, TOKENIZER].contains(name));
    bert.file(CONFIG)["architectures"] = json!([format!("{class}ForSequenceClassification")]);
    bert.file(CONFIG)["id2label"] = json!({"0": "LABEL_0"});
}

fn input(model: &Model, texts: (&str, Option<&str>)) -> Vec<u32> {
    let tokenizer = Tokenizer::of(model.header().unwrap()).unwrap();
    tokenizer.input(texts, 99, true).unwrap()
}

#[test]
fn an_embedder_has_its_pooling_its_length_and_its_tokenizer() {
    let env = env(|_| ());
    let model = env.pull("Org/Model").unwrap();
    assert_eq!(
        (&*model.name, model.task),
        ("Org/Model:F16", Task::Embedding)
    );
    let expected = [
        ("bert.pooling_type", 2_u32.into()),
        ("bert.context_length", 6_u32.into()),
    ];
    assert_metadata(&model.path, &expected);
    assert_eq!(
        tensor(&model.path, "position_embd.weight").1,
        rows(&[0], 12)
    );
    assert_eq!(input(&model, ("Áb c a a", None)), [1, 3, 4, 0, 3, 2]);
}

#[test]
fn a_name_without_a_tag_keeps_to_the_default_and_needs_no_network() {
    let env = env(|_| ());
    let default = env.pull("Org/Model").unwrap();
    let copy = |from: &_, to: &_, _: &_| fs::copy(from, to).map(drop).map_err(|it| it.to_string());
    env.store.pull("Org/Model:Q4_K_M", None, &copy).unwrap();
    env.hub.state().files.clear();
    assert_eq!(
        env.store.find("org/model").unwrap().unwrap().name,
        default.name
    );
    assert_eq!(env.pull("Org/Model").unwrap().name, default.name);
    assert_eq!(
        env.pull("Org/Model:Q4_K_M").unwrap().name,
        "Org/Model:Q4_K_M"
    );
}

#[test]
fn an_old_cased_checkpoint_with_only_a_word_list_takes_the_mean() {
    let env = env(|bert| {
        bert.files.retain(|name, _| *name == CONFIG);
        *bert.file("vocab.txt") = json!("[UNK]\n[CLS]\n[SEP]\nA\n##é\n");
        *bert.file("tokenizer_config.json") =
            json!({"do_lower_case": false, "model_max_length": 1e30});
        for (name, _) in &mut bert.tensors {
            *name = format!("bert.{}", name.replace("Norm.weight", "Norm.gamma"));
        }
        bert.add("cls.seq_relationship", &[2, 2]);
    });
    let model = env.pull("Org/Model").unwrap();
    let expected = [
        ("bert.pooling_type", 1_u32.into()),
        ("bert.context_length", 8_u32.into()),
    ];
    assert_metadata(&model.path, &expected);
    assert_eq!(input(&model, ("Aé a", None)), [1, 3, 4, 0, 2]);
}

#[test]
fn a_cross_encoder_keeps_its_pooler_and_the_type_of_its_second_text() {
    let env = env(|bert| {
        as_classifier(bert, "Bert");
        bert.add("classifier", &[1, 2]);
    });
    let model = env.pull("Org/Model").unwrap();
    assert_eq!(model.task, Task::Reranking);
    assert_eq!(tensor(&model.path, "cls.weight").0, [2, 2]);
    // The second type's embedding is 2 more than the first's, which is one row of these tables.
    let twice = rows(&[0, 1, 2, 3, 4, 1, 2, 3, 4, 5], 2);
    assert_eq!(tensor(&model.path, "token_embd.weight").1, twice);
    assert_eq!(input(&model, ("a", Some("ab"))), [1, 3, 2, 8, 9, 7]);
}

#[test]
fn xlm_roberta_skips_two_positions_and_doubles_its_separator() {
    let env = env(|bert| {
        as_classifier(bert, "XLMRoberta");
        bert.file(CONFIG)["model_type"] = json!("xlm-roberta");
        bert.add("classifier.dense", &[2, 2]);
        bert.add("classifier.out_proj", &[1, 2]);
        let tokenizer = bert.file(TOKENIZER);
        tokenizer["normalizer"] = Json::Null;
        tokenizer["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": "▁"});
        tokenizer["post_processor"]["type"] = json!("RobertaProcessing");
        let vocab = json!([
            ["[UNK]", 0],
            ["[CLS]", 0],
            ["[SEP]", 0],
            ["▁a", -1],
            ["▁b", -1]
        ]);
        tokenizer["model"] = json!({"unk_id": 0, "vocab": vocab});
    });
    let model = env.pull("Org/Model").unwrap();
    let positions = rows(&[2, 3, 4, 5, 6, 7], 2);
    assert_eq!(tensor(&model.path, "position_embd.weight").1, positions);
    assert_eq!(input(&model, ("a", Some("b b"))), [1, 3, 2, 2, 4, 2]);
}

#[test]
fn what_would_give_a_wrong_vector_is_refused_by_name_before_the_download() {
    let cases: [(Change, &str); 11] = [
        (
            |b| b.file("modules.json")[1] = json!({"type": "sentence_transformers.models.Dense"}),
            "module \"Dense\"",
        ),
        (
            |b| *b.file(POOLING) = Json::Null,
            "no file \"1_Pooling/config.json\"",
        ),
        (
            |b| b.file(POOLING)["pooling_mode_max_tokens"] = json!(true),
            "max_tokens",
        ),
        (
            |b| {
                *b.file("config_sentence_transformers.json") =
                    json!({"default_prompt_name": "q", "prompts": {"q": "query: "}});
            },
            "default prompt \"query: \"",
        ),
        (
            |b| b.file(CONFIG)["position_embedding_type"] = json!("alibi"),
            "alibi",
        ),
        (|b| b.file(CONFIG)["hidden_act"] = json!("relu"), "relu"),
        (
            |b| b.file(CONFIG)["num_attention_heads"] = json!(0),
            "num_attention_heads is 0",
        ),
        (
            |b| b.file(TOKENIZER)["added_tokens"][0]["special"] = json!(false),
            "added token",
        ),
        (
            |b| b.file(TOKENIZER)["normalizer"] = json!({"type": "NFKC"}),
            "WordPiece",
        ),
        (
            |b| {
                as_classifier(b, "Bert");
                b.file(CONFIG)["id2label"]["1"] = json!("entailment");
            },
            "2 labels",
        ),
        (
            |b| {
                as_classifier(b, "Bert");
                b.file(CONFIG)["architectures"][0] = json!("BertForTokenClassification");
            },
            "BertForTokenClassification",
        ),
    ];
    for (change, expected) in cases {
        let env = env(change);
        assert_fails(env.pull("Org/Model"), expected);
        assert_eq!(env.hub.downloads(".safetensors"), 0);
    }
}
