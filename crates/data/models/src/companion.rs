//! Checks what goes with a model: an adapter, a draft model and a chat template. llama-server would
//! fail on a wrong one only as it starts, or would go on without it.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use files::At;

use crate::gguf::{Array, Header, Value};
use crate::{Error, Model, Task};

/// A template is one argument of llama-server's, and Linux limits those to 128 KiB.
const MAX_TEMPLATE_BYTES: usize = 100_000;
/// The most that is read. A tokenizer's config has much besides its template.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// llama.cpp compares two vocabularies from this token on, and lets their sizes differ by so many.
const FIRST_COMPARED_TOKEN: usize = 5;
const MAX_SIZE_DIFFERENCE: usize = 128;

/// Fails unless the file is a LoRA adapter whose tensors all fit the model's.
pub fn check_adapter(model: &Model, path: &Path) -> Result<(), Error> {
    let misfit = |reason| Error::Adapter {
        path: path.into(),
        model: model.name.clone(),
        reason,
    };
    if path.is_dir() || path.extension().is_some_and(|it| it == "safetensors") {
        let remedy = "it must be a GGUF, which llama.cpp's convert_lora_to_gguf.py makes";
        return Err(misfit(remedy.into()));
    }
    adapter_fits(&Header::read(path)?, &model.header()?).map_err(misfit)
}

fn adapter_fits(adapter: &Header, model: &Header) -> Result<(), String> {
    let text = |key| adapter.metadata.get(key).and_then(Value::as_str);
    if (text("general.type"), text("adapter.type")) != (Some("adapter"), Some("lora")) {
        return Err("its header does not say that it is a LoRA adapter".into());
    }
    if adapter.architecture() != model.architecture() {
        let architecture = adapter.architecture().unwrap_or_default();
        return Err(format!("it is for the architecture {architecture:?}"));
    }
    let (weights, factors) = (shapes(model), shapes(adapter));
    if factors.is_empty() {
        return Err("it has no tensors".into());
    }
    for tensor in &adapter.tensors {
        let name = &tensor.name;
        let Some((weight, "a" | "b")) = name.rsplit_once(".lora_") else {
            // llama.cpp passes over these, as most adapters work without them.
            if name.ends_with("_norm.weight") {
                continue;
            }
            return Err(format!("its tensor {name:?} is no factor of a LoRA"));
        };
        let factor = |letter| factors.get(format!("{weight}.lora_{letter}").as_str());
        let fits = match (weights.get(weight), factor('a'), factor('b')) {
            (Some(whole), Some(a), Some(b)) if weight.ends_with("token_embd.weight") => {
                *whole == [b[1], a[1]] && a[0] == b[0]
            }
            (Some(whole), Some(a), Some(b)) => *whole == [a[0], b[1]] && a[1] == b[0],
            _ => false,
        };
        if !fits {
            return Err(format!(
                "its factors for {weight:?} do not fit; it may be for another size of the model"
            ));
        }
    }
    Ok(())
}

/// Each tensor's columns and rows.
fn shapes(header: &Header) -> HashMap<&str, [u64; 2]> {
    let shape = |dims: &[u64]| [0, 1].map(|at| dims.get(at).copied().unwrap_or(1));
    let tensors = header.tensors.iter();
    HashMap::from_iter(tensors.map(|it| (it.name.as_str(), shape(&it.dims))))
}

/// Fails unless the two models generate text, with the same tokens.
pub fn check_draft(model: &Model, draft: &Model) -> Result<(), Error> {
    let reason = if [model.task, draft.task] != [Task::Generation; 2] {
        "both must be models that generate text"
    } else if !have_same_tokens(&without_merges(model)?, &without_merges(draft)?) {
        "their tokenizers differ; take a smaller model of the same family"
    } else {
        return Ok(());
    };
    Err(Error::Draft {
        draft: draft.name.clone(),
        model: model.name.clone(),
        reason,
    })
}

/// A model's header without its largest part, so that two of them fit in little more memory than one.
fn without_merges(model: &Model) -> Result<Header, Error> {
    let mut header = model.header()?;
    header.metadata.remove("tokenizer.ggml.merges");
    Ok(header)
}

fn have_same_tokens(first: &Header, second: &Header) -> bool {
    let both = |key: &str| {
        let key = format!("tokenizer.ggml.{key}");
        [first, second].map(|header| header.metadata.get(&key))
    };
    let agree = |key: &str| matches!(both(key), [a, b] if a == b);
    let frames_alike = |token: &str| match both(&format!("add_{token}_token")) {
        [Some(a), Some(b)] if a != b => false,
        [Some(Value::Bool(true)), _] | [_, Some(Value::Bool(true))] => {
            agree(&format!("{token}_token_id"))
        }
        _ => true,
    };
    let [
        Some(Value::Array(Array::String(a))),
        Some(Value::Array(Array::String(b))),
    ] = both("tokens")
    else {
        return false;
    };
    let mut pairs = a.iter().zip(b).skip(FIRST_COMPARED_TOKEN);
    agree("model")
        && frames_alike("bos")
        && frames_alike("eos")
        && a.len().abs_diff(b.len()) <= MAX_SIZE_DIFFERENCE
        && pairs.all(|(a, b)| a == b)
}

/// Reads a Jinja chat template, which may also be the `chat_template` of a JSON file.
pub fn read_template(path: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    read.at("read", path)?;
    template_in(&bytes).map_err(|reason| Error::Template {
        path: path.into(),
        reason,
    })
}

fn template_in(bytes: &[u8]) -> Result<String, String> {
    let mut text = files::decode(bytes).map_err(|error| error.to_string())?;
    if let Ok(serde_json::Value::Object(config)) = serde_json::from_str(&text) {
        let template = config.get("chat_template").and_then(|it| it.as_str());
        text = template
            .ok_or("it is JSON whose chat_template is no text")?
            .into();
    }
    // Jinja reads every kind of line ending as this one.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if text.len() > MAX_TEMPLATE_BYTES {
        return Err(format!("it is over {MAX_TEMPLATE_BYTES} bytes"));
    }
    if !text.contains("messages") || !text.contains("{{") {
        return Err("it must be Jinja that writes out `messages`, as on Hugging Face".into());
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::TensorInfo;

    fn header(metadata: &[(&str, Value)], tensors: &[(&str, [u64; 2])]) -> Header {
        let tensor = |&(name, dims): &(&str, [u64; 2])| TensorInfo {
            name: name.into(),
            dims: dims.into(),
            ggml_type: 0,
            offset: 0,
            bytes: 0,
        };
        let entry = |(key, value): &(&str, Value)| (key.to_string(), value.clone());
        Header {
            metadata: metadata.iter().map(entry).collect(),
            tensors: tensors.iter().map(tensor).collect(),
            data_offset: 0,
        }
    }

    fn text(text: &str) -> Value {
        text.to_owned().into()
    }

    #[test]
    fn every_factor_of_an_adapter_must_fit() {
        let llama = ("general.architecture", text("llama"));
        let weights = [("q", [8, 16]), ("token_embd.weight", [8, 100])];
        let model = header(std::slice::from_ref(&llama), &weights);
        let kind = [
            llama,
            ("general.type", text("adapter")),
            ("adapter.type", text("lora")),
        ];
        let fits = |tensors: &[_]| adapter_fits(&header(&kind, tensors), &model).is_ok();
        let (a, b) = (("q.lora_a", [8, 2]), ("q.lora_b", [2, 16]));
        assert!(fits(&[a, b, ("out_norm.weight", [8, 1])]));
        assert!(fits(&[
            ("token_embd.weight.lora_a", [2, 100]),
            ("token_embd.weight.lora_b", [2, 8])
        ]));
        assert!(!fits(&[]) && !fits(&[a]) && !fits(&[a, b, ("q", [8, 16])]));
        assert!(!fits(&[a, ("q.lora_b", [2, 32])]) && !fits(&[a, ("q.lora_b", [4, 16])]));
        assert!(!fits(&[("k.lora_a", [8, 2]), ("k.lora_b", [2, 16])]));
        assert!(adapter_fits(&model, &model).is_err());
    }

    #[test]
    fn a_draft_may_have_a_few_more_tokens_but_no_other() {
        let with = |tokens: std::ops::Range<u32>, adds_bos: bool| {
            let tokens = Vec::from_iter(tokens.map(|it| it.to_string()));
            let metadata = [
                ("tokenizer.ggml.tokens", tokens.into()),
                ("tokenizer.ggml.add_bos_token", adds_bos.into()),
            ];
            header(&metadata, &[])
        };
        let drafts = [
            (0..228, true),
            (0..229, true),
            (1..101, true),
            (0..100, false),
        ];
        let fits = |(tokens, bos)| have_same_tokens(&with(0..100, true), &with(tokens, bos));
        assert_eq!(drafts.map(fits), [true, false, false, false]);
    }

    #[test]
    fn a_template_is_the_same_however_it_was_saved() {
        let clean = "{{ messages[0].content }}\né\n";
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        let config = serde_json::json!({"chat_template": clean}).to_string();
        for saved in [windows.as_bytes(), &utf16, config.as_bytes()] {
            assert_eq!(template_in(saved).unwrap(), clean);
        }
        let long = clean.repeat(MAX_TEMPLATE_BYTES / 10);
        for wrong in [
            "",
            "chatml",
            "{{ .Prompt }}",
            r#"{"a": "{{ messages }}"}"#,
            &long,
        ] {
            assert!(template_in(wrong.as_bytes()).is_err(), "{wrong:.20}");
        }
    }
}
